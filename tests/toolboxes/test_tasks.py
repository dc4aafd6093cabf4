"""A detector, a segmentor and a classifier on one ResNet, and their export."""

import copy
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch
from mmengine.config import Config, ConfigDict
from mmengine.dist import barrier
from mmengine.model import convert_sync_batchnorm
from mmengine.registry import MODELS

from mmext_omni import ConfigError, current_source, eval_history, preview_schedule
from mmext_omni.cli import export
from mmext_omni.cli import train as train_command
from tests.support.processes import on_ranks
from tests.support.toolboxes import without_us
from tests.support.toolboxes.configs import EXAMPLES, narrowed
from tests.support.toolboxes.running import (
    history_of,
    run_script,
    runner_of,
    weights_at,
)
from tests.support.toolboxes.tasks import SCORES, plain, predictions, three_tasks
from tests.support.toy_tasks import MIXES
from tests.support.toys import ROOT, Do, log_of, logged

EMA = dict(type='EMAHook', momentum=0.5, update_buffers=True)


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def without_this_package(toolbox, folder, image):
    """The test script's scores, and the inferencer's sample and classes."""
    command = [sys.executable, '-I', without_us.__file__, toolbox, folder, image]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (scores,) = Path(folder).glob('test/*/*.json')
    inferred = pickle.loads(Path(folder, 'inferred.pkl').read_bytes())
    return json.loads(scores.read_text()), *inferred


@pytest.mark.slow
def test_three_tasks_learn_and_each_scores_the_same_once_exported():
    def keep(runner, batch_idx, data_batch, outputs):
        last[current_source() or 'main'] = outputs[-1], type(runner.visualizer).__name__

    last, cfg = {}, three_tasks(param_scheduler=None, custom_hooks=[EMA])
    cfg.train_cfg.update(max_epochs=12, val_interval=12)
    cfg.default_hooks.checkpoint.interval = 12
    cfg.optim_wrapper.optimizer = dict(type='AdamW', lr=1e-3)
    cfg.model.separate_norm = ['seg']
    cfg.model.tasks.main.backbone.norm_eval = False
    cfg.dump('three.py')
    (runner := runner_of(cfg)).register_hook(Do(with_args=True, after_val_iter=keep))
    runner.train()
    for key in ('loss', 'loss/seg', 'loss/cls'):
        assert mean(logged(runner, key)[-8:]) < 0.8 * mean(logged(runner, key)[:8]), key
    metrics = eval_history(runner)[-1]['metrics']
    assert all(metrics[key] > 0 for key in SCORES.values())
    assert 'class 0 is' not in log_of(runner) and 'normalises' not in log_of(runner)

    toolboxes = dict(main='mmdet', seg='mmseg', cls='mmpretrain')
    kinds = 'DetLocalVisualizer', 'SegLocalVisualizer', 'UniversalVisualizer'
    for (task, toolbox), kind in zip(toolboxes.items(), kinds):
        export.main(['three.py', 'run/epoch_12.pth', '--out', task, '--task', task])
        sample, visualizer = last[task]
        scores, inferred, classes = without_this_package(toolbox, task, sample.img_path)
        key = SCORES[task]
        assert scores[key.removeprefix(f'{task}/')] == metrics[key]
        torch.testing.assert_close(
            predictions(inferred), predictions(sample), rtol=1e-3, atol=1e-3
        )
        assert classes == list(runner.train_loop.datasets[task].metainfo['classes'])
        assert visualizer == kind


@pytest.mark.slow
def test_a_run_of_one_task_is_exported_too():
    cfg = narrowed('resnet')
    cfg.custom_imports.imports = ['mmext_omni']
    cfg.dump('small.py')
    (runner := runner_of(cfg)).train()
    export.main(['small.py', 'run/iter_8.pth', '--out', 'out'])
    scores, *_ = without_this_package('mmpretrain', 'out', 'data/val/red/0.jpg')
    key = 'accuracy/top1'
    assert scores[key] == eval_history(runner)[-1]['metrics'][key]


@pytest.mark.slow
@pytest.mark.parametrize('name', ['yolox', 'resnet', 'soft_teacher', 'rtmpose'])
def test_with_one_task_it_reaches_the_plain_models_bits(name):
    def run(cfg):
        (runner := runner_of(cfg)).train()
        return weights_at('run/iter_8.pth'), eval_history(runner)

    alone, cfg = run(narrowed(name)), narrowed(name)
    cfg.model = dict(type='OmniModel', tasks=dict(main=cfg.model))
    weights, history = run(cfg)
    assert_same_bits(weights, alone[0])
    assert history == alone[1]


def whole_and_resumed():
    options = ['three.py', '--launcher', 'pytorch', '--work-dir']
    train_command.main([*options, 'whole'])
    barrier()
    train_command.main([*options, 'resumed', '--resume', 'whole/epoch_1.pth'])


@pytest.mark.slow
@pytest.mark.parametrize('mix', MIXES)
def test_two_ranks_with_accumulation_resume_to_the_same_bits(mix):
    cfg = three_tasks(**{'optim_wrapper.accumulative_counts': 2})
    settings = dict(MIXES[mix], order='even') if mix == 'weighted' else MIXES[mix]
    if mix == 'ratio':
        settings = dict(settings, ratio=[1, 1, 1])
    cfg.train_cfg.update(mix=settings, epoch_length=4, val_interval=2)
    cfg.dump('three.py')
    on_ranks(whole_and_resumed)
    whole = weights_at('whole/epoch_2.pth')
    assert_same_bits(weights_at('resumed/epoch_2.pth'), whole)
    assert history_of('resumed') == history_of('whole')
    assert set(SCORES.values()) < set(history_of('whole')[-1]['metrics'])
    earlier = weights_at('whole/epoch_1.pth')
    heads = (
        'bbox_head.retina_cls',
        'tasks.seg.decode_head.conv_seg',
        'tasks.cls.head.fc',
    )
    assert not any(whole[f'{k}.weight'].equal(earlier[f'{k}.weight']) for k in heads)


def test_the_main_tasks_settings_and_checks_hold():
    resnet = MODELS.build(dict(type='mmdet.ResNet', depth=18))
    torch.nn.init.normal_(resnet.layer2[0].bn1.running_mean)
    torch.save(start := resnet.state_dict(), 'resnet.pth')
    cfg = three_tasks(custom_hooks=[dict(type='NumClassCheckHook')])
    cfg.train_cfg.max_epochs, cfg.param_scheduler = 1, None
    cfg.model.tasks.main.backbone.init_cfg = dict(
        type='Pretrained', checkpoint='resnet.pth'
    )
    cfg.model.tasks.seg.pretrained = 'open-mmlab://resnet18_v1c'  # not to be fetched
    keys = {'backbone.layer4': dict(lr_mult=0), 'decode_head': dict(lr_mult=10)}
    cfg.optim_wrapper.paramwise_cfg = dict(custom_keys=keys)
    (runner := runner_of(cfg)).train()
    end = runner.model.backbone.state_dict()
    moved = {key.split('.')[0] for key in start if not start[key].equal(end[key])}
    assert moved == {'layer2', 'layer3'}  # by frozen_stages=1, and by lr_mult
    assert all(start[key].equal(end[key]) for key in start if 'running' in key)
    curves = preview_schedule(cfg, dataset_size=8).curves
    assert curves['tasks.seg.decode_head'][0] == 0.01 and len(curves) == 3

    cfg.model.tasks.main.bbox_head.num_classes = 4
    with pytest.raises(ConfigError, match=r"task 'main'.*bbox_head.num_classes is 4"):
        runner_of(cfg).train()
    cfg.train_dataloader.labels = 'own'  # which leaves it to mmdet's own check
    with pytest.raises(AssertionError, match=r'`num_classes` \(4\) in RetinaHead'):
        runner_of(cfg).train()


@pytest.mark.parametrize('training', [False, True])
def test_each_task_has_the_features_of_its_plain_model(training):
    model, images = runner_of(three_tasks()).model, torch.randn(2, 3, 64, 64)
    model.init_weights()
    sides = {}
    for name, task in model.train(training).routes.tasks.items():
        own = MODELS.build(ConfigDict(copy.deepcopy(task.model), _scope_=task.scope))
        own.train(training).load_state_dict(model.model_for(name).state_dict())
        features = model.model_for(name).backbone(images)
        assert_same_bits(features, own.backbone(images))
        sides[name] = [level.shape[-1] for level in features]
    assert sides == dict(main=[16, 8, 4, 2], seg=[16, 8, 8, 8], cls=[2])


def test_the_guides_example_trains_with_the_line_that_its_refusal_shows():
    plain('retinanet').dump('cars.py')
    plain('deeplabv3').dump('roads.py')
    guide = (ROOT / 'docs/guides/several-tasks.md').read_text()
    text = re.findall(r'```python\n(.*?)```', guide, re.S)[0]
    text = text.replace("dict(seg, backbone=dict(type='ResNet'))", 'seg')
    Path('both.py').write_text(text := text.replace('max_epochs=12', 'max_epochs=1'))
    with pytest.raises(ConfigError, match="task 'seg'.*stem.0.weight") as refusal:
        runner_of(Config.fromfile('both.py'))
    line = str(refusal.value).splitlines()[-1]
    assert line.endswith("backbone=dict(type='ResNet'))")
    Path('both.py').write_text(text + line)
    (runner := runner_of(Config.fromfile('both.py'))).train()
    assert runner.model.tasks.seg.backbone.strides == (1, 2, 1, 1)
    assert len(logged(runner, 'loss/seg')) == 4


def test_a_detector_beside_a_segmentor_is_offered_its_own_strides():
    plain('retinanet').dump('det.py')
    cfg = plain('deeplabv3')
    tasks = dict(main=cfg.model, det=dict(like='det.py'))
    cfg.model = dict(type='OmniModel', tasks=tasks, shared=['backbone'])
    with pytest.raises(ConfigError, match=r'backbone=dict\(deep_stem=True\)\)$'):
        runner_of(cfg)


def train_with_cp():
    train_command.main(['three.py', '--launcher', 'pytorch', '--work-dir', 'run'])


@pytest.mark.slow
def test_with_cp_under_ddp_changes_no_weight():
    def parameters(with_cp):
        cfg = three_tasks(**{'train_cfg.max_epochs': 1, 'train_cfg.val_begin': 9})
        for task in cfg.model.tasks.values():
            task.setdefault('backbone', {})['with_cp'] = with_cp
        cfg.dump('three.py')
        on_ranks(train_with_cp)
        state = weights_at('run/epoch_1.pth')
        return {key: one for key, one in state.items() if key.endswith('weight')}

    assert_same_bits(parameters(True), parameters(False))


def test_yolox_switches_its_mode_beside_another_task():
    narrowed('deeplabv3').dump('seg.py')
    cfg = narrowed('yolox')
    backbone = dict(cfg.model.backbone, _delete_=True, _scope_='mmdet')
    head = dict(in_channels=384, in_index=2)
    seg = dict(like='seg.py', backbone=backbone, decode_head=head, auxiliary_head=None)
    tasks = dict(main=cfg.model, seg=seg)
    cfg.model = dict(type='OmniModel', tasks=tasks, shared=['backbone'])
    cfg.train_cfg.sources.seg = dict(like='seg.py')
    (runner := runner_of(cfg)).train()
    assert len(logged(runner, 'loss_l1')) == 4 and len(logged(runner, 'loss/seg')) == 8
    assert "Task 'seg' normalises its input differently" in log_of(runner)


def test_show_dir_draws_each_task_with_its_own_toolbox():
    cfg = three_tasks()
    cfg.test_cfg = dict(cfg.val_cfg, type='OmniTestLoop')
    for toolbox in ('mmseg', 'mmpretrain'):
        own = Config.fromfile(f'{toolbox}_task.py')
        own.default_hooks.visualization.interval = 1
        own.dump(own.filename)
    torch.save(runner_of(cfg).model.state_dict(), 'model.pth')
    cfg.dump('three.py')
    flags = '--work-dir', 'out', '--show-dir', 'shown'
    assert 'score: ' in run_script('mmdet', 'test.py', 'three.py', 'model.pth', *flags)
    assert len(list(Path('out').glob('*/shown/*.jpg'))) == 3
    drawn = {path.name[:4] for path in Path('out').glob('*/vis_data/vis_image/*')}
    assert drawn == {'seg_', 'cls_'}


def test_the_example_builds_as_it_is_and_converts_to_syncbn():
    model = runner_of(Config.fromfile(EXAMPLES / 'three_tasks.py')).model
    model = convert_sync_batchnorm(model)
    tasks = [model.model_for(name) for name in SCORES]
    assert all(task.backbone.bn1.weight is model.backbone.bn1.weight for task in tasks)
    layers = (one for task in tasks for one in task.modules())
    kinds = {type(layer) for layer in layers if hasattr(layer, 'running_mean')}
    assert kinds == {torch.nn.SyncBatchNorm}


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (
            {'val_cfg.sources.city': dict(like='seg')},
            "set 'city'.*is routed to task 'main'.*routes={'city': 'seg'}",
        ),
        ({'val_cfg.score': {'sem/mIoU': 1}}, "score watches 'sem/mIoU'"),
    ],
)
def test_mistakes_are_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        runner_of(three_tasks(**change)).train()
