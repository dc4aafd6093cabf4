"""A mask's background, and its coarse labels, in training and in scoring."""

from pathlib import Path

import numpy as np
import pytest
import torch

from mmext_omni import ConfigError
from tests.support.toolboxes.data import save
from tests.support.toolboxes.partial import (
    BLUE,
    CONCAT,
    GREEN,
    RED,
    gradients,
    masks,
    only_background,
    pushed_down,
    segmentation,
)
from tests.support.toolboxes.running import runner_of

CE, DICE = dict(type='CrossEntropyLoss'), dict(type='DiceLoss', use_sigmoid=False)
HEADS = dict(
    cross_entropy={},
    ohem_sampler=dict(sampler=dict(type='OHEMPixelSampler', thresh=0.7, min_kept=100)),
    dice=dict(loss_decode=DICE),
    sigmoid_dice=dict(loss_decode=[CE, dict(type='DiceLoss')]),
)


@pytest.mark.parametrize('mix', [None, CONCAT], ids=['in turn', 'mixed'])
@pytest.mark.parametrize('head', HEADS)
def test_the_background_lowers_only_labelled_classes(head, mix):
    cfg = only_background(segmentation('deeplabv3', mix=mix))
    dict.update(cfg.model.decode_head, HEADS[head])  # which does not merge
    found = gradients(cfg, 'conv_seg')
    assert len(found['web']) == 4  # two iterations, and the auxiliary head too
    assert pushed_down(found['web']) == {BLUE}
    assert pushed_down(found['main']) == {RED, GREEN, BLUE}


def test_with_all_absent_the_background_is_a_class_that_lowers_the_others():
    cfg = only_background(segmentation('deeplabv3'))
    cfg.train_cfg.sources.web.absent = 'all'
    with pytest.raises(ConfigError, match="'red', 'green', 'background', 'blue'"):
        runner_of(cfg).train()
    cfg.model.decode_head.num_classes = cfg.model.auxiliary_head.num_classes = 4
    assert pushed_down(gradients(cfg, 'conv_seg')['web'], 4) == {RED, GREEN}


@pytest.mark.slow
def test_the_ohem_loss_of_ddrnet():
    cfg = only_background(segmentation('ddrnet'))
    for loss in cfg.model.decode_head.loss_decode:
        loss.class_weight = None
    assert pushed_down(gradients(cfg, 'conv_seg|aux_cls_seg')['web']) == {BLUE}


@pytest.mark.slow
def test_a_cascade_of_heads():
    cfg = only_background(segmentation('ocrnet'))
    assert pushed_down(gradients(cfg, r'1\.conv_seg')['web']) == {BLUE}


def test_dice_takes_void_for_no_negative_of_an_unknown_class():
    cfg = segmentation('deeplabv3')
    cfg.model.decode_head.loss_decode = dict(type='DiceLoss')
    cfg.train_cfg.sources.web.labels = dict(background=None)
    for path in Path('web/mask').iterdir():  # blue only in a corner
        save(path, np.pad(np.ones((4, 4)), (0, 92)))
    for gradient in gradients(cfg, 'decode_head.conv_seg')['web']:
        assert gradient[:, BLUE, 2:, 2:].gt(0).all()
        assert gradient[:, :BLUE, 2:, 2:].eq(0).all()


@pytest.mark.slow
@pytest.mark.parametrize('mix', [None, CONCAT], ids=['in turn', 'mixed'])
def test_mask2former(mix):
    cfg = only_background(segmentation('mask2former', mix=mix))
    cfg.model.decode_head.loss_cls.class_weight = [1, 1, 1, 0.1]
    assert pushed_down(gradients(cfg, 'cls_embed')['web'], 4) == {BLUE}

    cfg.train_cfg.sources.web.update(absent='all', labels=dict(background=None))
    assert pushed_down(gradients(cfg, 'cls_embed')['web'], 4) == {RED, GREEN, BLUE}


@pytest.mark.slow
def test_mask2former_refuses_a_class_that_it_would_never_learn():
    cfg = segmentation('mask2former')
    cfg.model.decode_head.loss_cls.class_weight = [1, 1, 1, 0.1]
    cfg.train_dataloader.background = 'red'
    with pytest.raises(
        ConfigError, match='part of a background or a coarse label in all'
    ):
        runner_of(cfg).train()


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (
            {
                'model.decode_head.loss_decode': dict(
                    _delete_=True, type='LovaszLoss', reduction='none'
                )
            },
            'LovaszLoss, is not known',
        ),
        (
            {'train_cfg.sources.web.background': 'backgrund'},
            "Did you mean 'background'",
        ),
        (
            {'train_cfg.sources.web.absent': ['blue']},
            "absent names 'blue', which it labels",
        ),
        ({'train_cfg.sources.web.absent': ['rad']}, "absent: unknown class 'rad'"),
    ],
)
def test_mistakes_are_refused(change, message):
    cfg = segmentation('deeplabv3')
    cfg.merge_from_dict(change)
    cfg.model.decode_head.pop('dilations')
    with pytest.raises(ConfigError, match=message):
        runner_of(cfg).train()


def scores_of(colours, prediction=None, cfg=None, **entry):
    """The scores of a set, for a model that sees colours or has one `prediction`."""
    cfg = cfg or segmentation('deeplabv3')
    loader = dict(dataset=masks('held', colours), sampler=dict(type='DefaultSampler'))
    cfg.val_dataloader, cfg.val_cfg = dict(loader, **entry), dict(type='OmniValLoop')
    cfg.val_evaluator = dict(type='IoUMetric')
    runner = runner_of(cfg)

    def logits(inputs, metas):
        return (
            inputs
            if prediction is None
            else inputs * 0 + torch.eye(3)[prediction, :, None, None]
        )

    runner.model.inference = logits  # the channels are red, green and blue
    return runner.val()


@pytest.mark.parametrize(
    ('colours', 'entry'),
    [
        (dict(background='green', blue='blue'), {}),
        (dict(blue='blue', rest='red'), dict(background='rest')),
        (dict(background='green', blue='blue'), dict(labels=dict(background=None))),
        (dict(blue='blue', warm='green'), dict(labels=dict(warm=('red', 'green')))),
    ],
)
def test_one_class_is_scored_against_the_rest(colours, entry):
    assert scores_of(colours, **entry)['mIoU'] == 100
    assert (
        scores_of(colours, BLUE, **entry)['mIoU'] == 25
    )  # 50 for blue, 0 for the rest


def test_an_absent_class_on_the_background_is_a_miss():
    colours = dict(background='green', blue='blue')
    assert scores_of(colours, absent=['green'])['mIoU'] == 50


def test_a_class_that_is_a_sources_background_must_say_what_it_is():
    def scores(**entry):
        cfg = segmentation('deeplabv3')
        cfg.train_dataloader.background = 'red'
        return scores_of(dict(red='blue', green='green'), cfg=cfg, **entry)

    with pytest.raises(ConfigError, match="give it background='red', and otherwise"):
        scores()
    assert scores(background='red')['mIoU'] == 100
    assert scores(background=False)['mIoU'] == 50


@pytest.mark.parametrize('labels', [{}, dict(background=None)])
def test_one_class_is_scored_against_the_rest_even_if_all_others_are_absent(labels):
    colours = dict(background='green', blue='blue')
    assert scores_of(colours, BLUE, labels=labels, absent='all')['mIoU'] == 25


def test_one_class_and_void_is_refused():
    with pytest.raises(ConfigError, match='scored in only one class'):
        scores_of(dict(blue='blue'))


def test_the_loss_of_a_set_is_that_of_its_own_classes():
    cfg = segmentation('deeplabv3')
    loader = dict(cfg.train_cfg.sources.web, batch_size=4)
    cfg.val_dataloader, cfg.val_evaluator = loader, dict(type='IoUMetric')
    cfg.val_cfg = dict(type='OmniValLoop', compute_loss=True)
    runner = runner_of(cfg)
    runner.model.decode_head.conv_seg.register_forward_hook(lambda m, i, out: out * 0)
    expected = -(np.log(2 / 3) + np.log(1 / 3)) / 2
    assert runner.val()['decode.loss_ce'] == pytest.approx(expected, rel=1e-5)
