"""Each toolbox's own config trains on two sources, scores two sets, and resumes."""

import csv
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from mmengine.dist import get_rank

from mmext_omni import ConfigError
from mmext_omni.cli import train as train_command
from tests.support.processes import Ranks, wait_until
from tests.support.toolboxes.configs import MODELS, narrowed, with_oracle
from tests.support.toolboxes.running import (
    history_of,
    run_script,
    runner_of,
    weights_at,
)
from tests.support.toys import Do, log_of

SCORES = dict(
    mmdet='coco/bbox_mAP', mmseg='mIoU', mmpose='coco/AP', mmpretrain='accuracy/top1'
)


def train(owner, work_dir, resume_from=None):
    flags = ['--resume', resume_from] if resume_from else []
    if resume_from and owner == 'mmseg':  # whose flag takes no file
        flags = ['--resume', '--cfg-options', f'load_from={resume_from}']
    output = run_script(owner, 'train.py', 'small.py', '--work-dir', work_dir, *flags)
    return output, history_of(work_dir), weights_at(f'{work_dir}/iter_8.pth')


@pytest.mark.parametrize('name', MODELS)
def test_through_both_scripts(name):
    toolbox, cfg = MODELS[name][0], narrowed(name)
    if name in ('retinanet', 'deeplabv3', 'resnet'):
        cfg.train_dataloader.update(num_workers=1, persistent_workers=True)
    cfg.dump('small.py')
    output, history, weights = train(toolbox, 'whole')
    assert 'loss/web' in output
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert [record['iter'] for record in history][-2:] == [4, 8]
    score = SCORES[toolbox]
    assert {score, f'web/{score}', f'mean/{score}'} <= set(history[-1]['metrics'])

    resumed = 'whole/iter_5.pth'
    for number, run in enumerate(
        [('ours', None), ('ours', resumed), (toolbox, resumed)]
    ):
        output, other_history, other_weights = train(run[0], f'run{number}', run[1])
        assert other_history == history
        torch.testing.assert_close(other_weights, weights, rtol=0, atol=0)
        assert 'not exact' not in output

    flags = ['--not-show', '--export', 'lr.csv', '-s', 'lr.png']
    assert "main's" in run_script('ours', 'vis_lr.py', 'small.py', *flags)
    (scalars,) = Path('whole').glob('*/vis_data/scalars.json')
    lines = map(json.loads, scalars.read_text().splitlines())
    with open('lr.csv') as file:
        previewed = [float(row['lr']) for row in csv.DictReader(file)]
    assert previewed == [line['lr'] for line in lines if 'lr' in line]


def test_a_resume_under_cached_mosaic_says_once_that_it_is_not_exact():
    cfg = narrowed('rtmdet')
    cfg.default_hooks.checkpoint.update(interval=2, max_keep_ckpts=-1)
    runner_of(cfg).train()
    cfg.update(resume=True, load_from='run/iter_2.pth')
    (resumed := runner_of(cfg)).train()
    (line,) = (line for line in log_of(resumed).splitlines() if 'not exact' in line)
    assert "CachedMosaic (of 'main', 'web') and CachedMixUp" in line


def steps_of(dataset):
    skipped = getattr(dataset, '_skip_type_keys', None) or ()
    steps = getattr(dataset.pipeline, 'transforms', dataset.pipeline)
    return [name for step in steps if (name := type(step).__name__) not in skipped]


@pytest.mark.parametrize('name', ['rtmdet', 'yolox', 'rtmpose', 'resnet'])
def test_a_switch_reaches_the_sources_with_mains_recipe_and_no_other(name):
    cfg, seen = narrowed(name), []
    web, main = cfg.train_cfg.sources.web, cfg.train_dataloader.dataset
    other = [step for step in main.pipeline if step.type != 'RandomFlip']
    cfg.train_cfg.sources.other = dict(like='web', dataset=dict(pipeline=other))
    cfg.train_cfg.mix = None
    if name == 'rtmdet':  # written out, as before there was `like`
        cfg.train_cfg.sources.web = dict(
            dataset={**main, **web.dataset}, labels='by_name'
        )

    def note(runner):
        datasets = runner.train_loop.datasets
        seen.append({key: (steps_of(d), id(d.pipeline)) for key, d in datasets.items()})

    runner = runner_of(cfg)
    runner.register_hook(Do(after_train_epoch=note))
    runner.train()
    before, after = seen
    assert before['web'][0] == before['main'][0]
    assert after['main'] != before['main']
    assert after['web'][0] == after['main'][0]
    assert after['web'] != before['web'] and after['web'][1] != after['main'][1]
    assert after['other'] == before['other']
    assert log_of(runner).count("Sources that follow: 'web'. With another recipe") == 1


@pytest.mark.slow
@pytest.mark.parametrize('rows', [5, 1])
@pytest.mark.parametrize('mix', ['RatioMix', 'JointMix'])
@pytest.mark.parametrize(
    'main', [dict(), dict(sampler=dict(type='DefaultSampler'), drop_last=True)]
)
def test_deeplab_gets_no_batch_of_one(main, mix, rows):
    cfg, sizes = narrowed('deeplabv3'), set()
    cfg.train_dataloader.update(main)
    dataset = {**cfg.train_dataloader.dataset, **cfg.web_train, 'indices': rows}
    cfg.train_cfg.update(max_iters=3, mix=dict(type=mix))
    cfg.train_cfg.sources.web = dict(dataset=dataset, labels=cfg.labels)
    runner = runner_of(cfg)
    runner.model.backbone.register_forward_pre_hook(
        lambda module, args: sizes.add(len(args[0])) if module.training else None
    )
    runner.train()
    assert sizes == {2 if mix == 'RatioMix' else 4}


@pytest.mark.parametrize('form', ['scope', 'file', 'toolbox'])
def test_a_source_and_a_set_of_another_toolbox(form):
    seg, cfg = narrowed('deeplabv3'), with_oracle('retinanet')
    seg.dump('seg.py')
    source = eval_set = dict(like='seg.py')
    if form == 'scope':
        source = dict(seg.train_dataloader, _scope_='mmseg')
        source['dataset'].pop('_scope_')
        eval_set = dict(
            dataloader=dict(dataset=source['dataset']),
            evaluator=dict(type='IoUMetric'),
            _scope_='mmseg',
        )
    elif form == 'toolbox':
        name = 'mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py'
        source = eval_set = dict(like=name)
    cfg.train_cfg.sources = dict(seg=dict(source, labels='own'))
    cfg.val_cfg.sources = dict(seg=dict(eval_set, labels='own'))
    runner = runner_of(cfg)
    sample = runner.train_loop.datasets['seg'][0]['data_samples']
    assert type(sample).__name__ == 'SegDataSample'
    assert type(runner.val_loop.sets[1].evaluator.metrics[0]).__name__ == 'IoUMetric'


def test_like_shows_what_to_write_for_a_wrapper_of_several():
    cfg = narrowed('soft_teacher')
    cfg.train_cfg.sources.web.dataset = dict(ann_file='train.json')
    with pytest.raises(ConfigError, match=r'holds 2 datasets.*datasets=\[dict\(type='):
        runner_of(cfg).train()


def train_until_told():
    train_command.main(['small.py', '--launcher', 'pytorch', '--work-dir', 'run'])
    return get_rank()


def test_two_ranks_train_and_save_on_sigterm():
    cfg = narrowed('retinanet')
    cfg.train_cfg.max_epochs = 1000
    cfg.dump('small.py')
    run = Ranks(train_until_told)
    wait_until(Path('run/last_checkpoint').exists)
    os.kill(run.processes[1].pid, signal.SIGTERM)
    assert run.exit_codes() == [75, 75]
    assert weights_at(Path('run/last_checkpoint').read_text())


def test_an_error_in_the_model_names_the_source_and_the_rows():
    cfg = narrowed('resnet')
    cfg.model.head.in_channels = 7
    del cfg.default_hooks.eval
    with pytest.raises(Exception, match=r"batch of source '\w+', rows \[\d+, \d+\]"):
        runner_of(cfg).train()
