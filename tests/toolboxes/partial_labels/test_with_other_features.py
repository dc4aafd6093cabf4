"""The rules in mmdet's own models, with workers, ranks, a resume and an export."""

from pathlib import Path

import pytest
import torch
from mmdet.apis import init_detector

from mmext_omni.cli import export
from tests.support.processes import on_ranks
from tests.support.toolboxes.classes import edit_json
from tests.support.toolboxes.partial import (
    BLUE,
    CONCAT,
    all_absent,
    detection,
    gradients,
    only_background,
    pushed_down,
    segmentation,
)
from tests.support.toolboxes.running import runner_of, weights_at


def saving(cfg):
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=2)
    cfg.default_hooks.checkpoint, cfg.custom_imports = (
        saver,
        dict(imports=['mmext_omni']),
    )
    return cfg


def mask_rcnn_beside_boxes(**train_cfg):
    cfg = saving(detection('mask_rcnn', iterations=4, **train_cfg))
    cfg.model.roi_head.mask_head.class_agnostic = True
    edit_json(
        'web.json', lambda file: [a.pop('segmentation') for a in file['annotations']]
    )
    return cfg


@pytest.mark.slow
def test_a_resume_is_exact_and_the_export_is_a_stock_model():
    cfg = mask_rcnn_beside_boxes(mix=CONCAT)
    cfg.custom_hooks = [dict(type='EMAHook')]
    cfg.dump('merged.py')
    runner_of(cfg).train()
    whole = weights_at('run/iter_4.pth')
    cfg.update(resume=True, load_from='run/iter_2.pth')
    runner_of(cfg).train()
    torch.testing.assert_close(weights_at('run/iter_4.pth'), whole, rtol=0, atol=0)

    export.main(['merged.py', 'run/iter_4.pth', '--out', 'plain'])
    text = (config := next(Path('plain').glob('*.py'))).read_text()
    assert 'mmext_omni' not in text and 'Omni' not in text
    model = init_detector(
        config, str(next(Path('plain').glob('*.pth'))), 'random', 'cpu'
    )
    assert model.dataset_meta['classes'] == ('red', 'green', 'blue')


def train_on_a_rank(cfg):
    cfg.update(launcher='pytorch')
    cfg.model_wrapper_cfg = dict(device_ids=None, broadcast_buffers=False)
    (runner := runner_of(cfg)).train()
    return runner.model.module.roi_head.mask_head.conv_logits.bias.tolist()


@pytest.mark.slow
def test_ddp_needs_no_search_for_the_mask_heads_unused_parameters():
    first, second = on_ranks(train_on_a_rank, mask_rcnn_beside_boxes())
    assert first == second != [0]


def test_the_box_head_keeps_its_gradient_under_autocast():
    """The RPN's rule runs it once without one."""
    runner = runner_of(detection('faster_rcnn', iterations=1))
    head = runner.model.roi_head.bbox_head
    forward, seen = runner.model.loss, []
    head.fc_cls.weight.register_hook(seen.append)

    def loss(*args):
        with torch.autocast('cpu', enabled=False):  # which keeps the cache of casts
            return forward(*args)

    runner.model.loss = loss
    head.forward = torch.autocast('cpu')(head.forward)
    runner.train()
    assert seen[0].any()


@pytest.mark.slow
def test_compiled(monkeypatch):
    # torch 2.1 cannot trace mmengine's preprocessor.
    monkeypatch.setattr('torch._dynamo.config.suppress_errors', True)

    def trained(cfg, **options):
        cfg.update(options)
        (runner := runner_of(cfg)).train()
        return runner.model.bbox_head.retina_cls.weight

    cfg = detection('retinanet')
    cfg.model.bbox_head.loss_cls.update(gamma=0.0)  # so that the background counts
    compiled = trained(cfg.copy(), compile=dict(backend='eager'))
    assert torch.allclose(compiled, trained(cfg), rtol=0, atol=1e-7)
    assert not torch.allclose(compiled, trained(all_absent(cfg)), rtol=0, atol=1e-6)


def test_auto_mix_keeps_the_only_source_of_a_class():
    cfg = detection('retinanet', with_objects=False, mix=dict(type='AutoMix'))
    assert pushed_down(gradients(cfg, 'retina_cls')['web']) == {BLUE}  # of its probes
    (runner := runner_of(cfg)).train()
    assert runner.message_hub.get_scalar('train/share/web').current() >= 0.1 / 1.1


def test_each_task_has_its_own_rule_on_tied_weights():
    segmentor, cfg = (
        segmentation('deeplabv3'),
        detection('retinanet', with_objects=False),
    )
    segmentor.model.backbone.type = 'ResNet'
    streets = dict(seg=segmentor.train_dataloader, more=segmentor.train_cfg.sources.web)
    cfg.train_cfg.sources.update(
        {n: dict(s, _scope_='mmseg') for n, s in streets.items()}
    )
    tasks = dict(main=cfg.model, seg=dict(segmentor.model, _scope_='mmseg'))
    cfg.model = dict(
        type='OmniModel', tasks=tasks, shared=['backbone'], routes=dict(more='seg')
    )
    found = gradients(only_background(cfg), 'retina_cls|conv_seg')
    assert pushed_down(found['web']) == pushed_down(found['more']) == {BLUE}


def test_with_no_unknown_class_the_bits_are_those_of_absent_all():
    def found(cfg):
        cfg.train_dataloader.dataset = cfg.train_cfg.sources.web.dataset
        cfg.train_cfg.classes = ['blue', 'x', 'y']
        return gradients(cfg, 'retina_cls')['web']

    rule, plain = (
        found(detection('retinanet')),
        found(all_absent(detection('retinanet'))),
    )
    torch.testing.assert_close(rule, plain, rtol=0, atol=0)
