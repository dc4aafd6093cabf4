"""The toolboxes' test and log scripts, on two sets and two sources."""

import json
import re
from pathlib import Path

import mmengine
import pytest
from mmengine.runner import save_checkpoint

from mmext_omni import ConfigError
from tests.support.toolboxes.configs import MODELS, narrowed, with_oracle
from tests.support.toolboxes.running import run_script, runner_of

OWN = dict(
    retinanet=dict(type='CocoMetric', ann_file='data/web/val.json'),
    deeplabv3=dict(type='IoUMetric'),
    rtmpose=dict(type='CocoMetric', ann_file='data/web/val.json'),
    resnet=dict(type='Accuracy'),
)


def prepared(name, like=True):
    """A config whose second set is a copy of main's, or else written out in full."""
    cfg = narrowed(name)
    web = cfg.test_cfg.sources.web
    if not like:
        del web['like']
        web.dataloader.dataset = {
            **cfg.test_dataloader.dataset,
            **web.dataloader.dataset,
        }
        web.evaluator = OWN[name]
    save_checkpoint(dict(state_dict=runner_of(cfg).model.state_dict()), 'model.pth')
    return cfg


def run_test(name, cfg, *flags):
    cfg.dump('small.py')
    args = 'small.py', 'model.pth', '--work-dir', 'out'
    return run_script(MODELS[name][0], 'test.py', *args, *flags)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize('like', [True, False])
@pytest.mark.parametrize('name', OWN)
def test_results_and_pictures_of_each_set_have_a_place(name, like):
    cfg = prepared(name, like)
    if name == 'deeplabv3':
        cfg.default_hooks.visualization.interval = 1
        run_test(name, cfg, '--out', 'masks', '--show-dir', 'shown')
        assert (len(names_in('masks')), len(names_in('masks/web'))) == (3, 5)
        shown = names_in('shown/vis_data/vis_image')
        assert (len(shown), sum(file.startswith('web_') for file in shown)) == (8, 5)
        return
    out = '--dump' if name == 'rtmpose' else '--out'
    run_test(name, cfg, out, 'results.pkl', '--show-dir', Path('shown').absolute())
    for file, folder, is_web in [
        ('results', 'shown', False),
        ('results_web', 'shown/web', True),
    ]:
        results = mmengine.load(f'{file}.pkl')
        assert {'data/web' in result['img_path'] for result in results} == {is_web}
        assert len(names_in(folder)) == len(results)


@pytest.mark.parametrize('like', [True, False])
@pytest.mark.parametrize('name', ['retinanet', 'deeplabv3', 'resnet'])
def test_tta_reaches_each_set(name, like):
    cfg = prepared(name, like)
    # The same data under both names, so the two scores must be equal.
    twin = cfg.test_cfg.sources.web
    twin.pop('labels', None), twin.pop('evaluator', None)
    twin.dataloader.dataset = {} if like else cfg.test_dataloader.dataset.copy()
    if name == 'deeplabv3':
        cfg.tta_pipeline[1].transforms[0] = cfg.tta_pipeline[1].transforms[0][:2]
    run_test(name, cfg, '--tta')
    (history,) = Path('out').glob('*/eval_history.jsonl')
    metrics = json.loads(history.read_text())['metrics']
    twins = {k: v for k, v in metrics.items() if k.startswith('test/web/')}
    assert twins
    assert twins == {key: metrics[key.replace('web/', '')] for key in twins}


def test_tta_refuses_a_pipeline_that_it_cannot_augment():
    cfg = prepared('retinanet', like=False)
    cfg.test_cfg.sources.web.dataloader.dataset.pipeline[1].scale = (32, 32)
    with pytest.raises(ConfigError, match="'web': the model augments at test time"):
        run_test('retinanet', cfg, '--tta')


@pytest.mark.parametrize('flat', [False, True])
@pytest.mark.parametrize('file', ['scalars.json', '2*.json'])
def test_mmdets_log_script(flat, file):
    cfg = with_oracle('retinanet')
    cfg.train_cfg.flat_log_keys = flat
    cfg.custom_hooks = [dict(type='OmniEvalHook', initial=True)]
    runner_of(cfg).train()
    (log,) = Path('run').glob(f'*/vis_data/{file}')

    def analyze(*args):
        return run_script('mmdet', 'analysis_tools/analyze_logs.py', *args)

    assert re.search(r'average iter time: \d', analyze('cal_train_time', log))
    keys = ['loss', 'loss.web', 'bbox_mAP', 'web.coco.bbox_mAP'] if flat else ['loss']
    for key in keys:
        assert 'save curve' in analyze(
            'plot_curve', log, '--keys', key, '--out', 'a.png'
        )


@pytest.mark.parametrize(
    ('name', 'args'),
    [
        ('deeplabv3', ['--keys', 'loss', 'mIoU']),
        ('resnet', ['--keys', 'loss', 'accuracy/top1']),
    ],
)
def test_the_other_log_scripts(name, args):
    runner_of(with_oracle(name)).train()
    (log,) = Path('run').glob('*/vis_data/2*.json')
    first = ['plot_curve'] if name == 'resnet' else []
    script = 'analysis_tools/analyze_logs.py'
    run_script(MODELS[name][0], script, *first, log, *args, '--out', 'a.png')
    assert Path('a.png').exists()
