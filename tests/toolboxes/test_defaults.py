"""Resumes, scores and exports are right by default, on the toolboxes' own configs."""

import shutil

import pytest
import torch

from mmext_omni import CheckpointError, ConfigError, eval_history
from mmext_omni.cli import export
from tests.support.toolboxes.configs import narrowed
from tests.support.toolboxes.running import runner_of, weights_at
from tests.support.toys import log_of


def trained(cfg, start=None):
    if start is not None:
        cfg.update(resume=True, load_from=start)
    (runner := runner_of(cfg)).train()
    return runner


@pytest.mark.parametrize(
    ('name', 'key', 'meant'),
    [
        ('retinanet', 'web/coco/bbox_map', 'web/coco/bbox_mAP'),
        ('retinanet', 'coco/segm_mAP', 'coco/bbox_mAP'),
        ('deeplabv3', 'mIOU', 'mIoU'),
        ('rtmpose', 'coco/mAP', 'coco/AP'),
        ('resnet', 'accuracy/top5', 'accuracy/top1'),
    ],
)
def test_a_watched_key_that_no_metric_gives_is_refused(name, key, meant):
    cfg = narrowed(name)
    cfg.default_hooks.checkpoint.update(save_best=key, rule='greater')
    runner = runner_of(cfg)
    with pytest.raises(ConfigError, match=f'Did you mean {meant!r}'):
        runner.train()
    assert runner.iter == 0


def test_a_score_of_one_class_may_be_watched():
    cfg = narrowed('retinanet')
    cfg.val_evaluator.classwise = True
    key = f'coco/{cfg.train_dataloader.dataset.metainfo.classes[0]}_precision'
    cfg.default_hooks.checkpoint.update(save_best=key, rule='greater')
    assert key in eval_history(trained(cfg))[-1]['metrics']


@pytest.mark.parametrize('name', ['deeplabv3', 'yolox'])
def test_a_resume_inside_an_accumulation_window_is_exact(name):
    def config():
        cfg = narrowed(name)
        cfg.optim_wrapper.accumulative_counts = 3
        return cfg

    trained(config())
    shutil.copytree('run', 'whole')
    trained(config(), 'whole/iter_5.pth')
    torch.testing.assert_close(
        weights_at('run/iter_8.pth'), weights_at('whole/iter_8.pth'), rtol=0, atol=0
    )


def test_a_plain_model_scores_main_as_under_separate_norm():
    def run(separate):
        cfg = narrowed('deeplabv3')
        if separate:
            tasks = dict(main=cfg.model)
            cfg.model = dict(type='OmniModel', tasks=tasks, separate_norm=['web'])
        cfg.train_cfg.mix = dict(type='RatioMix')
        return eval_history(trained(cfg))[-1]['metrics'], weights_at('run/iter_8.pth')

    (scores, weights), (separate_scores, separate_weights) = run(False), run(True)
    assert scores['mIoU'] == separate_scores['mIoU'] > 0
    assert all(one.equal(separate_weights[key]) for key, one in weights.items())


def test_a_changed_config_is_listed_refused_or_not_exported(capsys):
    narrowed('resnet').dump('small.py')
    cfg = narrowed('resnet')
    cfg.model.backbone.strides = (1, 1, 2, 2)
    trained(cfg)
    with pytest.raises(SystemExit):
        export.main(['small.py', 'run/iter_8.pth', '--out', 'out'])
    assert 'model.backbone.strides went from [1, 1, 2, 2]' in capsys.readouterr().err

    cfg.train_cfg.sources.web.loss_weight = 0.5
    log = log_of(trained(cfg, 'run/iter_5.pth'))
    assert 'train_cfg.sources.web.loss_weight went from None to 0.5' in log
    cfg.optim_wrapper.optimizer.lr *= 2
    with pytest.raises(CheckpointError, match='Say whose schedule to follow'):
        trained(cfg, 'run/iter_5.pth')
