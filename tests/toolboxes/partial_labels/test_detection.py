"""A source's background says nothing against a class that it does not label."""

import pytest
import torch

from mmext_omni import ConfigError, eval_history
from mmext_omni.partial_labels import ClassScores, register_head, tables
from tests.support.toolboxes.classes import edit_json
from tests.support.toolboxes.partial import (
    BLUE,
    CLASS_LAYERS,
    CONCAT,
    GREEN,
    RED,
    all_absent,
    detection,
    gradients,
    layers,
    pushed_down,
)
from tests.support.toolboxes.running import runner_of
from tests.support.toys import log_of

EVERY = {RED, GREEN, BLUE}
IN_CI = ('retinanet', 'fcos', 'faster_rcnn', 'yolov8', 'yolox')
MIXES = pytest.mark.parametrize('mix', [None, CONCAT], ids=['in turn', 'mixed'])


def each(names):
    marks = {name: () if name in IN_CI else pytest.mark.slow for name in names}
    return pytest.mark.parametrize(
        'name', [pytest.param(name, marks=marks[name]) for name in names]
    )


def pushed_by_source(cfg, name):
    pattern, width = CLASS_LAYERS[name]
    found = gradients(cfg, pattern)
    return {source: pushed_down(outputs, width) for source, outputs in found.items()}


@MIXES
@each(CLASS_LAYERS)
def test_the_background_lowers_only_labelled_classes(name, mix):
    cfg = detection(name, with_objects=False, mix=mix)
    assert pushed_by_source(cfg, name) == dict(main={RED, GREEN}, web={BLUE})


@each(CLASS_LAYERS)
def test_it_lowers_all_classes_if_the_others_are_absent(name):
    cfg = all_absent(detection(name, with_objects=False))
    assert pushed_by_source(cfg, name) == dict(main=EVERY, web=EVERY)


@each(CLASS_LAYERS)
def test_a_labelled_object_is_no_other_class(name):
    assert pushed_by_source(detection(name), name) == dict(main=EVERY, web=EVERY)


def test_one_absent_class():
    cfg = detection('retinanet', with_objects=False)
    cfg.train_cfg.sources.web.absent = ['red']
    assert pushed_by_source(cfg, 'retinanet')['web'] == {RED, BLUE}


def objectness_gradients(name, cfg):
    """The largest for each source, in a model that takes everything for blue."""
    is_blue = torch.tensor([-20.0, -20.0, 20.0])

    def see_blue(model):
        if name == 'yolov5':  # one layer gives boxes, objectness and classes
            for layer in layers(model, r'convs_pred\.\d'):
                layer.bias.view(3, 8)[:, 5:] = is_blue
        for layer in layers(model, 'fc_cls|conv_cls.\\d') if name != 'yolov5' else ():
            layer.bias[:3] = is_blue

    pattern = dict(yolox=r'conv_obj\.\d', yolov5=r'convs_pred\.\d').get(name, 'rpn_cls')
    found = gradients(cfg, pattern, see_blue)
    return {s: max(g.abs().max().item() for g in found[s]) for s in ('main', 'web')}


@MIXES
@each(['yolox', 'yolov5', 'faster_rcnn', 'cascade_rcnn'])
def test_objectness_is_kept_where_the_model_sees_an_unknown_class(name, mix):
    found = objectness_gradients(name, detection(name, with_objects=False, mix=mix))
    assert found['main'] < 1e-5 * found['web']


@each(['yolox', 'yolov5', 'faster_rcnn'])
def test_objectness_is_lowered_there_if_the_class_is_absent(name):
    found = objectness_gradients(name, all_absent(detection(name, with_objects=False)))
    assert found['main'] > 0.3 * found['web'] > 0


@each(['retinanet', 'faster_rcnn', 'yolov8', 'detr'])
def test_a_coarse_object_raises_each_of_its_classes(name):
    cfg = detection(name)
    cfg.train_cfg.sources.web.labels = dict(blue=('green', 'blue'))
    if name == 'faster_rcnn':
        cfg.model.roi_head.bbox_head.reg_class_agnostic = True
    pattern, width = CLASS_LAYERS[name]

    def raised(outputs):
        return pushed_down([-gradient for gradient in outputs], width)

    cfg.train_cfg.sources.web.absent = 'all'  # so that the background raises nothing
    assert raised(gradients(cfg, pattern)['web']) == {GREEN, BLUE}


@each(['detr', 'dino', 'rtmdet', 'yolov8'])
def test_an_assigner_treats_the_classes_of_a_coarse_label_alike(name):
    """The model is the same, with the rows of green and blue swapped."""

    def found(order):
        cfg = all_absent(detection(name, iterations=1))
        cfg.train_cfg.sources.web.labels = dict(blue=('green', 'blue'))
        cfg.optim_wrapper.optimizer.lr = 0

        def swap(model):
            for layer in layers(model, CLASS_LAYERS[name][0]):
                *_, layer = layer.modules()
                layer.weight[GREEN].normal_(std=3)
                layer.weight[BLUE], layer.bias[BLUE] = 0, -10
                for tensor in (layer.weight, layer.bias):
                    tensor[[GREEN, BLUE]] = tensor[order]

        outputs = gradients(cfg, CLASS_LAYERS[name][0], swap)['web']
        return [(g.movedim(1, -1) if g.ndim == 4 else g)[..., order] for g in outputs]

    torch.testing.assert_close(found([GREEN, BLUE]), found([BLUE, GREEN]))


def without_masks(file):
    for annotation in file['annotations']:
        del annotation['segmentation']


@MIXES
@pytest.mark.parametrize('where', ['files', 'pipeline'])
@each(['mask_rcnn', 'cascade_rcnn'])
def test_a_source_without_masks_trains_only_the_boxes(name, where, mix):
    cfg = all_absent(detection(name, mix=mix))
    for part in (
        cfg.model.train_cfg.rcnn
        if name == 'cascade_rcnn'
        else [cfg.model.train_cfg.rcnn]
    ):
        part.assigner.update(pos_iou_thr=0.99, match_low_quality=False)  # 2 an image
    edit_json('web.json', without_masks)
    cfg.model.roi_head.mask_head.class_agnostic = True
    cfg.train_cfg.sources.web.dataset.pipeline[1].with_mask = where == 'files'
    for layer, expected in dict(conv_logits={'main'}, fc_reg={'main', 'web'}).items():
        found = gradients(cfg, layer)
        assert {s for s in found if any(g.any() for g in found[s])} == expected


def test_a_class_without_masks_needs_a_shared_mask_and_the_log_says_what_is_lacking():
    cfg = detection('mask_rcnn', iterations=2)
    edit_json('web.json', without_masks)
    with pytest.raises(
        ConfigError, match="masks of 'blue'. Give it class_agnostic=True"
    ):
        runner_of(cfg).train()
    cfg.model.roi_head.mask_head.class_agnostic = True
    cfg.train_cfg.sources.web.num_workers = cfg.train_dataloader.num_workers = 1
    (runner := runner_of(cfg)).train()
    assert "- source 'main' does not label 'blue'\n" in log_of(runner)
    assert "'web' does not label 'red', 'green', and has no masks\n" in log_of(runner)
    assert not any(callable(v) for v in vars(runner.model.rpn_head).values())


@pytest.mark.parametrize(
    ('name', 'change', 'message'),
    [
        (
            'ssd',
            {},
            "source 'main' does not label 'blue', and model.bbox_head \\(SSDHead\\) "
            "cannot.*\n- give absent='all' to source 'main' and source 'web'",
        ),
        (
            'retinanet',
            {'model.bbox_head.loss_cls': dict(_delete_=True, type='GHMC')},
            'its loss, GHMC, is not known',
        ),
        (
            'retinanet',
            {'train_cfg.mix': dict(type='JointMix', combine='tuple')},
            "combine='tuple' a loss does not know its source",
        ),
        (
            'retinanet',
            {
                'train_cfg.sources.web.labels': dict(blue=None),
                'train_cfg.classes': ['red', 'green', 'blue'],
            },
            "source 'web': it labels none of the classes.*absent='all'",
        ),
        (
            'faster_rcnn',
            {
                'train_cfg.mix': CONCAT,
                'model.train_cfg.rcnn.sampler.type': 'OHEMSampler',
            },
            "mines hard examples.*Use combine='sum'",
        ),
        (
            'yolox',
            {'train_cfg.sources.web.labels': dict(blue=('green', 'blue'))},
            'cannot train on a coarse label(.|\n)*one name, or None',
        ),
    ],
)
def test_what_no_rule_serves_is_refused_before_training(name, change, message):
    cfg = detection(name)
    cfg.merge_from_dict(change)
    with pytest.raises(ConfigError, match=message):
        (runner := runner_of(cfg)).train()
    assert runner.iter == 0


def test_what_would_stay_untrained_is_refused():
    cfg = detection('mask_rcnn')
    for name in ('main', 'web'):
        edit_json(f'{name}.json', without_masks)
    with pytest.raises(ConfigError, match='mask_head: no source has masks'):
        runner_of(cfg).train()
    cfg = detection('faster_rcnn')
    cfg.train_dataloader.labels = dict(red=('red', 'green'), green=None)
    with pytest.raises(ConfigError, match="'green' is only part.*reg_class_agnostic"):
        runner_of(cfg).train()


def boxes_for_mask_rcnn(**evaluator):
    cfg = detection('mask_rcnn', iterations=1)
    for name in ('main', 'web'):
        edit_json(f'{name}.json', without_masks)
    torch.save(runner_of(cfg).model.state_dict(), 'trained.pth')
    cfg.load_from, cfg.val_cfg = 'trained.pth', dict(type='OmniValLoop')
    cfg.val_dataloader = cfg.train_dataloader
    cfg.val_evaluator = dict(type='CocoMetric', ann_file='main.json', **evaluator)
    return runner_of(cfg)


def test_a_trained_mask_rcnn_is_tuned_and_scored_on_boxes_alone():
    (runner := boxes_for_mask_rcnn(metric='bbox')).train()
    assert 'must have learnt this elsewhere: no source has masks' in log_of(runner)
    assert 'coco/bbox_mAP' in eval_history(runner)[-1]['metrics']
    with pytest.raises(ConfigError, match=r"no masks.*evaluator=dict\(metric='bbox'"):
        boxes_for_mask_rcnn(metric=['bbox', 'segm']).train()


def test_a_rule_that_has_no_effect_stops_the_first_step(monkeypatch):
    monkeypatch.setattr(tables, 'RULES', dict(tables.RULES))
    register_head('mmdet.FreeAnchorRetinaHead', ClassScores())
    cfg = detection('retinanet')
    cfg.model.bbox_head.type = 'FreeAnchorRetinaHead'
    with pytest.raises(ConfigError, match='loss_by_feat did not call loss_cls'):
        runner_of(cfg).train()


def test_a_registered_head(monkeypatch):
    monkeypatch.setattr(tables, 'RULES', dict(tables.RULES))
    register_head('mmdet.FoveaHead', ClassScores('loss_cls'))
    found = gradients(detection('fovea', with_objects=False), 'conv_cls')
    assert pushed_down(found['web']) == {BLUE}
    with pytest.raises(ConfigError, match='cannot tell the images of a batch apart'):
        runner_of(detection('fovea', mix=CONCAT)).train()
