"""AutoMix and omni-report on the toolboxes' own configs."""

from pathlib import Path

import pytest
import torch

from mmext_omni.cli import report
from tests.support.toolboxes.configs import every_dict, narrowed
from tests.support.toolboxes.running import history_of, runner_of, weights_at
from tests.support.toolboxes.tasks import plain, three_tasks
from tests.support.toy_tasks import headed, omni, two_sources
from tests.support.toys import PLAIN_SGD, logged, train


def trained(cfg, mix):
    cfg.train_cfg.mix = mix
    if 'max_epochs' in cfg.train_cfg:
        cfg.train_cfg.epoch_length = 4
    (runner := runner_of(cfg)).train()
    return runner, weights_at(Path('run/last_checkpoint').read_text())


@pytest.mark.slow
@pytest.mark.parametrize('name', ['rtmdet', 'yolox', 'deeplabv3', 'rtmpose', 'resnet'])
def test_with_pinned_weights_probes_change_no_bit(name):
    def config():
        cfg = narrowed(name)
        if name == 'resnet':
            cfg.model.backbone.with_cp = True
        for part in every_dict(dict(cfg)):
            if 'pipeline' in part:
                steps = part['pipeline']
                part['pipeline'] = [s for s in steps if 'Cached' not in s['type']]
        return cfg

    runner, probed = trained(config(), dict(type='AutoMix', fixed=dict(web=1)))
    assert 0 < abs(logged(runner, 'agreement/web')[0]) < 1
    _, unprobed = trained(config(), dict(type='WeightedMix', order='even'))
    torch.testing.assert_close(probed, unprobed, rtol=0, atol=0)


@pytest.mark.slow
def test_retinanet_takes_up_a_source_resumes_and_is_reported(capsys):
    cfg = narrowed('retinanet')
    cfg.train_cfg.sources.twin = dict(like='main')
    runner, whole = trained(cfg, dict(type='AutoMix'))
    assert logged(runner, 'samples/twin')[0] > 0
    cfg.update(resume=True, load_from='run/iter_5.pth')
    torch.testing.assert_close(
        trained(cfg, dict(type='AutoMix'))[1], whole, rtol=0, atol=0
    )

    capsys.readouterr()
    report.main(['run', '--not-show'])
    out = capsys.readouterr().out
    assert 'iteration 8, over 1 resume' in out and Path('run_report.png').exists()
    last = history_of('run')[-1]['metrics']['web/coco/bbox_mAP']
    (row,) = (line for line in out.splitlines() if ' web/coco/bbox_mAP ' in line)
    assert row.split()[-4:] == [f'{last:.6g}', '8', '(epoch', '2)']


def test_three_tasks_keep_training_their_heads():
    runner, _ = trained(three_tasks(), dict(type='AutoMix', fixed=dict(cls=1)))
    assert logged(runner, 'share/seg')[0] > 0 and logged(runner, 'samples/cls')[0] > 0
    assert all(logged(runner, f'agreement/{name}') != [0] for name in ('seg', 'cls'))


def test_a_stock_run_of_mmseg_is_reported(capsys):
    cfg = plain('deeplabv3')
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=4, val_interval=2)
    (runner := runner_of(cfg)).train()
    capsys.readouterr()
    report.main(['run', '--not-show', '--metrics', 'mIoU'])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if 'mIoU' in line)
    last = runner.message_hub.get_scalar('val/mIoU').current()
    assert row.split()[-2:] == [f'{last:.6g}', str(runner.iter)]


def test_compiled_on_this_old_torch_it_probes_and_keeps_norms_as_uncompiled():

    def run(model, **options):
        mix = dict(type='AutoMix', interval=2, fixed=dict(web=1))
        runner = train(
            two_sources(6, mix=mix), model=model, cfg=options, optim_wrapper=PLAIN_SGD
        )
        assert logged(runner, 'agreement/web')[-1] != 0
        return runner.model.state_dict()

    for model in (headed(), omni(separate_norm=['web'])):
        torch.testing.assert_close(
            run(model, compile=dict(backend='eager')), run(model)
        )
