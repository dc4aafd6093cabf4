"""Coarse labels and multi-label sources, with Mixup and CutMix."""

import json
from pathlib import Path

import pytest
import torch

from mmext_omni import ConfigError
from tests.support.toolboxes.data import RGB, noise, save
from tests.support.toolboxes.partial import (
    BLUE,
    CONCAT,
    GREEN,
    RED,
    all_absent,
    config_of,
    gradients,
    model_of,
    pushed_down,
)
from tests.support.toolboxes.running import runner_of

RESNET = 'mmpretrain::resnet/resnet18_8xb16_cifar10.py'
CSRA = 'mmpretrain::csra/resnet101-csra_1xb16_voc07-448px.py'
PIPELINE = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=32),
    dict(type='PackInputs'),
]
MIXES = pytest.mark.parametrize('mix', [None, CONCAT], ids=['in turn', 'mixed'])
AUGMENTS = pytest.mark.parametrize('augment', [None, 'Mixup', 'CutMix'])


def images(name, classes, labels, colours=None):
    rows = []
    for number, label in enumerate(labels):
        save(
            f'{name}/{number}.jpg',
            noise(number) // 2 + RGB[colours[number] if colours else 'red'],
        )
        rows.append(dict(img_path=f'{name}/{number}.jpg', gt_label=label))
    content = dict(metainfo=dict(classes=classes), data_list=rows)
    Path(f'{name}.json').write_text(json.dumps(content))
    kind = 'MultiLabelDataset' if isinstance(labels[0], list) else 'BaseDataset'
    return dict(dataset=dict(type=kind, ann_file=f'{name}.json', pipeline=PIPELINE))


def classifier(path, main, web, augment=None, **train_cfg):
    model = model_of(path)
    model.data_preprocessor.update(type='ClsDataPreprocessor', num_classes=3)
    if path == CSRA:
        model.backbone.depth, model.head.in_channels = 18, 512
    if augment:
        model.train_cfg = dict(augments=dict(type=augment, alpha=5.0))
    return config_of(model, 'mmpretrain', main, web, **train_cfg)


def coarse(**options):
    """Main's images are all green. Web's are all green or blue."""
    main = images('main', ['red', 'green', 'blue'], [GREEN] * 4)
    web = dict(images('web', ['cool'], [0] * 4), labels=dict(cool=('green', 'blue')))
    return classifier(RESNET, main, web, **options)


@AUGMENTS
@MIXES
def test_a_coarse_label_has_the_gradient_of_its_classes_sum(mix, augment):
    cfg, seen = coarse(mix=mix, augment=augment), []

    def watch(model):
        model.head.fc.register_forward_hook(lambda m, i, out: seen.append(out.detach()))
        # Only web's images are bright, so an input tells its share of them.
        model.backbone.register_forward_pre_hook(
            lambda m, i: seen.append(i[0].mean((1, 2, 3)))
        )

    for number in range(4):
        save(f'main/{number}.jpg', noise(0) * 0)
        save(f'web/{number}.jpg', noise(0) * 0 + 255)
    cfg.model.data_preprocessor.update(mean=[0] * 3, std=[255] * 3)
    found = gradients(cfg, 'head.fc', watch)
    of_web, logits = seen[-2], seen[-1].requires_grad_()
    log_p = logits.log_softmax(1)
    losses = -(1 - of_web) * log_p[:, GREEN] - of_web * log_p[:, GREEN:].logsumexp(1)
    (expected,) = torch.autograd.grad(losses.mean(), logits)
    actual = (
        torch.cat([found['main'][-1], found['web'][-1]]) if mix else found['web'][-1]
    )
    assert torch.allclose(actual, expected, atol=1e-6)


def test_label_smoothing_raises_both_classes_of_a_coarse_label():
    cfg = coarse()
    cfg.model.head.loss = dict(type='LabelSmoothLoss', label_smooth_val=0.1)
    assert pushed_down(
        gradients(cfg, 'head.fc', lambda m: m.head.fc.weight.mul_(0.01))['web']
    ) == {RED}


def multi_label(**options):
    """Main's images are red, and not green. Web's are green, and not blue."""
    main = images('main', ['red', 'green'], [[0], [0], [0], [0]])
    web = images('web', ['blue', 'green'], [[1], [1], [1], [1]])
    return classifier(CSRA, main, web, **options)


def pushed(cfg):
    def expose(model):
        model.head.add_module('logits', torch.nn.Identity())
        model.head.register_forward_hook(lambda head, _, out: head.logits(out))

    return {s: pushed_down(g) for s, g in gradients(cfg, 'logits', expose).items()}


@AUGMENTS
def test_an_unknown_class_of_a_multi_label_source_has_no_loss(augment):
    assert pushed(multi_label(augment=augment)) == dict(main={GREEN}, web={BLUE})
    cfg = all_absent(multi_label(augment=augment))
    assert pushed(cfg) == dict(main={GREEN, BLUE}, web={RED, BLUE})


def test_each_image_of_a_mixed_batch_has_its_own_unknown_classes():
    assert pushed(multi_label(mix=CONCAT)) == dict(main={GREEN}, web={BLUE})


@pytest.mark.parametrize('augment', ['Mixup', 'CutMix'])
def test_a_blend_knows_only_what_both_its_images_know(augment, monkeypatch):
    monkeypatch.setattr(torch, 'randperm', lambda count: torch.arange(count).flip(0))
    found = pushed(multi_label(mix=CONCAT, augment=augment))
    assert BLUE not in found['main'] | found['web']


def test_a_coarse_label_of_a_multi_label_source():
    cfg = multi_label()
    cfg.train_cfg.sources.web.labels = dict(green=('red', 'green'))
    cfg.train_cfg.sources.web.absent = 'all'
    assert pushed(cfg)['web'] == {BLUE}


def test_a_single_label_source_that_lacks_classes_trains_as_stock():
    def weights(cfg):
        (runner := runner_of(cfg)).train()
        return runner.model.head.fc.weight

    main, web = (
        images('main', ['red', 'green'], [0, 1] * 2),
        images('web', ['blue'], [0] * 4),
    )
    cfg = classifier(RESNET, main, web)
    assert weights(cfg).equal(weights(all_absent(cfg)))


def scores_of(classes, truth, colours, **entry):
    cfg = coarse()
    loader = dict(
        images('held', classes, truth, colours), sampler=dict(type='DefaultSampler')
    )
    cfg.val_dataloader, cfg.val_cfg = dict(loader, **entry), dict(type='OmniValLoop')
    cfg.val_evaluator = [dict(type='Accuracy'), dict(type='SingleLabelMetric')]
    cfg.model.data_preprocessor.to_rgb = True
    runner = runner_of(cfg)
    runner.model.extract_feat = lambda inputs: inputs.mean((2, 3))
    runner.model.head.forward = lambda colour: colour
    return runner.val()


def test_a_set_counts_any_class_of_a_coarse_label_as_right():
    colours, labels = ['green', 'blue', 'red', 'red'], dict(cool=('green', 'blue'))
    scores = scores_of(['cool', 'red'], [0, 0, 0, 1], colours, labels=labels)
    assert scores['accuracy/top1'] == 75
    assert scores['single-label/recall'] == pytest.approx((200 / 3 + 100) / 2)


def test_a_set_with_a_class_in_two_labels_is_refused():
    with pytest.raises(ConfigError, match="'blue' belongs to two of its labels"):
        scores_of(['cool', 'blue'], [0, 1], None, labels=dict(cool=('green', 'blue')))


def test_a_multi_label_set_adds_the_odds_of_a_coarse_labels_classes():
    cfg = multi_label()
    held = images('held', ['cool', 'red'], [[1], [1]])
    labels = dict(cool=('green', 'blue'))
    cfg.val_dataloader = dict(held, labels=labels, sampler=dict(type='DefaultSampler'))
    cfg.val_cfg = dict(type='OmniValLoop')
    cfg.val_evaluator = dict(type='MultiLabelMetric', average='micro', thr=0.5)
    runner = runner_of(cfg)
    runner.model.head.forward = lambda _: torch.tensor([[0.9, 0.3, 0.3]]).logit()
    assert runner.val()['multi-label/precision_micro'] == 100  # 0.46, and not 0.6
