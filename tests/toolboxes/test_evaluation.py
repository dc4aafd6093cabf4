"""Each set's numbers are its own, in both loops and in the hook."""

import copy

import mmengine
import numpy as np
import pytest
from mmengine.dist import get_world_size
from mmengine.registry import TRANSFORMS
from PIL import Image

from mmext_omni import ConfigError, eval_history
from tests.support.processes import on_ranks
from tests.support.toolboxes import data
from tests.support.toolboxes.configs import narrowed, with_oracle
from tests.support.toolboxes.running import runner_of

PERFECT = dict(retinanet='coco/bbox_mAP', rtmpose='coco/AP')


def scored(cfg, way, entry):
    """The metrics of `entry`, as the set 'web'."""
    if way == 'hook':
        cfg.val_cfg.sources = cfg.default_hooks.checkpoint.save_best = None
        cfg.train_cfg.max_epochs = 1
        cfg.custom_hooks = [dict(entry, type='OmniEvalHook', name='web')]
        (runner := runner_of(cfg)).train()
        return eval_history(runner)[0]['metrics']
    cfg[f'{way}_cfg'].sources = dict(web=entry)
    return getattr(runner_of(cfg), way)()


@pytest.mark.parametrize('way', ['val', 'test', 'hook'])
@pytest.mark.parametrize('like', [True, False])
@pytest.mark.parametrize('name', PERFECT)
def test_a_set_without_an_evaluator_is_scored_on_its_own_annotations(name, like, way):
    cfg = with_oracle(name)
    entry = copy.deepcopy(cfg.val_cfg.sources.web)
    if not like:
        del entry['like']
        entry.dataloader.dataset = {**cfg.val_dataloader.dataset, **cfg.web_val}
    assert scored(cfg, way, entry)[f'web/{PERFECT[name]}'] == 1


def test_a_pose_metric_with_no_file_takes_each_sets_own():
    cfg = with_oracle('rtmpose')
    cfg.val_evaluator.ann_file, cfg.train_cfg.max_epochs = None, 1
    cfg.custom_hooks = [
        dict(type='OmniEvalHook', name='h', evaluator=cfg.val_evaluator)
    ]
    (runner := runner_of(cfg)).train()
    metrics = {k: v for one in eval_history(runner) for k, v in one['metrics'].items()}
    assert {metrics[f'{p}coco/AP'] for p in ('', 'web/', 'h/', 'h/web/')} == {1}


@pytest.mark.parametrize('way', ['val', 'test', 'hook'])
def test_annotations_that_cannot_be_traced_are_refused(way):
    cfg = with_oracle('retinanet')
    for evaluator in (cfg.val_evaluator, cfg.test_evaluator):
        evaluator.ann_file = 'data/coco/annotations/instances_train2017.json'
    with pytest.raises(
        ConfigError, match="'web': its copy of CocoMetric.*ann_file=.*Give"
    ):
        scored(cfg, way, cfg.val_cfg.sources.web)


def test_mains_detected_boxes_are_not_copied():
    cfg = with_oracle('rtmpose')
    cfg.val_dataloader.dataset.bbox_file = 'boxes.json'
    box = dict(image_id=0, category_id=1, bbox=[1, 1, 9, 9], score=1)
    mmengine.dump([box], 'boxes.json')
    with pytest.raises(ConfigError, match="would keep bbox_file='boxes.json'"):
        runner_of(cfg).val()


def test_the_mean_leaves_out_a_size_that_a_set_does_not_have():
    metrics = runner_of(with_oracle('retinanet')).val()
    sizes = [
        [metrics[f'{p}coco/bbox_mAP_{s}'] for p in ('', 'web/', 'mean/')] for s in 'sl'
    ]
    assert sizes == [[1, -1, 1], [-1, -1, -1]]


def losses(name, load_first=False, with_mask=False):
    cfg = narrowed(name, write_data=False)
    cfg.val_cfg.compute_loss, cfg.val_dataloader.batch_size = True, 1
    pipeline = cfg.val_dataloader.dataset.pipeline
    pipeline[-2].with_mask = with_mask
    if load_first:
        pipeline.insert(1, pipeline.pop(-2))
    if get_world_size() > 1:
        cfg.update(launcher='pytorch', model_wrapper_cfg=dict(device_ids=None))
    cfg.custom_hooks = []
    metrics = runner_of(cfg).val()
    return {key: value for key, value in metrics.items() if 'loss' in key}


@pytest.mark.parametrize(
    ('name', 'with_mask'),
    [('retinanet', False), ('retinanet', True), ('rtmdet', False)],
)
def test_the_loss_is_that_of_boxes_which_fit_the_image(name, with_mask):
    data.write_boxes()
    right = losses(name, load_first=True, with_mask=with_mask)
    assert losses(name, with_mask=with_mask) == pytest.approx(right, rel=1e-5)
    assert {'loss', 'web/loss', 'mean/loss_bbox'} < set(right)


def test_a_loss_with_a_collective_finishes_on_unequal_portions():
    data.write_boxes()
    first, second = on_ranks(losses, 'rtmdet')
    assert first == second == pytest.approx(losses('rtmdet'), rel=0.2)


@pytest.mark.parametrize(
    ('name', 'cause'),
    [('rtmpose', 'has no GenerateTarget'), ('soft_teacher', 'semi-supervised')],
)
def test_a_loss_without_targets_is_refused_before_training(name, cause):
    cfg = narrowed(name)
    cfg.val_cfg.compute_loss = True
    with pytest.raises(ConfigError, match=f'compute_loss.*{cause}'):
        runner_of(cfg).val_loop  # noqa: B018


@pytest.mark.parametrize('name', ['deeplabv3', 'resnet'])
def test_the_loss_in_the_other_toolboxes(name):
    cfg = narrowed(name)
    cfg.val_cfg.compute_loss = True
    assert 0 < runner_of(cfg).val()['web/loss'] < float('inf')


def test_teacher_and_student_are_scored_as_by_mmdets_loop():
    cfg = narrowed('soft_teacher')
    ours = runner_of(cfg).val()
    cfg.val_cfg = dict(type='TeacherStudentValLoop')
    cfg.custom_hooks = [dict(type='OmniEvalHook', name='h')]
    theirs = runner_of(cfg)
    theirs.val()
    expected = eval_history(theirs)[0]['metrics']
    assert {key: ours[key] for key in expected} == expected
    for key in ('teacher', 'web/student', 'mean/teacher'):
        assert f'{key}/coco/bbox_mAP' in ours
    assert ours['coco/bbox_mAP'] == ours['teacher/coco/bbox_mAP']


@pytest.mark.parametrize(
    ('name', 'key'),
    [
        ('retinanet', 'wbe/coco/bbox_mAP'),
        ('deeplabv3', 'wbe/mIoU'),
        ('rtmpose', 'wbe/coco/AP'),
        ('resnet', 'wbe/accuracy/top1'),
    ],
)
def test_a_best_score_under_no_set_is_refused_before_training(name, key):
    cfg = with_oracle(name)
    cfg.default_hooks.checkpoint.update(save_best=key, rule='greater')
    runner = runner_of(cfg)
    with pytest.raises(ConfigError, match=f"save_best watches '{key}'.*'web', 'mean'"):
        runner.train()
    assert runner.iter == 0


@pytest.mark.parametrize('way', ['val', 'hook'])
def test_a_part_is_not_scored_against_the_whole_file(way):
    entry = dict(like='main', dataloader=dict(dataset=dict(indices=1)))
    with pytest.raises(ConfigError, match="'web'.*all of ann_file, though indices"):
        scored(with_oracle('retinanet'), way, entry)


def test_another_kind_of_annotation_file_needs_its_own_evaluator():
    entry = dict(like='main', dataloader=dict(dataset=dict(ann_file='val.txt')))
    with pytest.raises(ConfigError, match="'web'.*val.txt', which is another kind"):
        scored(with_oracle('retinanet'), 'val', entry)


@TRANSFORMS.register_module()
class MyMasks:
    def __call__(self, results):
        mask = np.array(Image.open(results['seg_map_path']))
        return dict(results, gt_seg_map=mask)


def test_the_loss_takes_a_users_own_loader_of_targets():
    cfg = narrowed('deeplabv3')
    cfg.val_cfg = dict(type='OmniValLoop', compute_loss=True)
    cfg.val_dataloader.dataset.pipeline.pop(1)  # Resize
    stock = runner_of(cfg).val()['loss']
    cfg.val_dataloader.dataset.pipeline[1] = dict(type='MyMasks')
    assert runner_of(cfg).val()['loss'] == stock


@pytest.mark.parametrize('kind', ['YOLOXHSVRandomAug', 'RandomShift'])
def test_the_loss_refuses_only_a_move_before_the_annotations(kind):
    cfg = narrowed('retinanet')
    cfg.val_cfg.compute_loss = True
    cfg.val_dataloader.dataset.pipeline.insert(1, dict(type=kind))
    if kind == 'RandomShift':
        with pytest.raises(ConfigError, match='loads them after RandomShift'):
            runner_of(cfg).val()
    else:
        assert runner_of(cfg).val()['web/loss'] > 0


@pytest.mark.parametrize('way', ['val', 'hook'])
def test_a_set_whose_images_are_missing_is_refused_before_training(way):
    cfg = with_oracle('retinanet')
    entry = cfg.val_cfg.sources.web
    entry.dataloader.dataset.data_prefix = dict(img='elsewhere')
    if way == 'hook':
        cfg.val_cfg.sources = cfg.default_hooks.checkpoint.save_best = None
        cfg.custom_hooks = [dict(entry, type='OmniEvalHook', name='web')]
    runner = runner_of(cfg)
    with pytest.raises(ConfigError, match="'web'.*elsewhere/0.jpg is missing"):
        runner.train()
    assert runner.iter == 0


def test_a_set_in_which_nothing_is_detected_scores_zero():
    cfg = narrowed('retinanet')
    cfg.model.test_cfg.score_thr = 1
    cfg.train_cfg.update(max_epochs=1, epoch_length=1)
    cfg.val_evaluator.classwise = True
    cfg.default_hooks.checkpoint.update(save_best='mean/coco/bbox_mAP')
    (runner := runner_of(cfg)).train()
    scores = eval_history(runner)[-1]['metrics']
    keys = 'bbox_mAP', 'bbox_mAP_s', 'bbox_mAP_m', 'bbox_mAP_l', 'red_precision'
    assert [scores[f'coco/{key}'] for key in keys] == [0, 0, 0, -1, 0]
    assert [scores[f'web/coco/{key}'] for key in keys] == [0, -1, 0, -1, 0]
    assert runner.message_hub.get_info('best_score') == 0
