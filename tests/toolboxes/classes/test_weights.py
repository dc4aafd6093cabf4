"""`load_from` finds each class's rows by its name, in the toolboxes' own models."""

import os
import time

import pytest
import torch
from mmengine.hub import get_config
from mmengine.registry import MODELS, init_default_scope
from mmengine.runner import CheckpointLoader

from mmext_omni import CheckpointError, ConfigError, eval_history
from mmext_omni.labels.weights import ClassRows, Names
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import TRAIN, only_main, pasted
from tests.support.toolboxes.configs import every_dict, narrowed
from tests.support.toolboxes.running import runner_of
from tests.support.toolboxes.tasks import plain, three_tasks
from tests.support.toys import Do, log_of

OLD, NEW = ('a', 'b', 'c'), ('c', 'new', 'a', 'b')
#: Where NEW has each of OLD.
PLACES = [2, 3, 0]

CONFIGS = dict(
    retinanet='mmdet::retinanet/retinanet_r18_fpn_1x_coco.py',
    ssd='mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py',
    yolov3='mmdet::yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
    yolox='mmdet::yolox/yolox_nano_8xb8-300e_coco.py',
    rtmdet='mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    mask_rcnn='mmdet::mask_rcnn/mask-rcnn_r18_fpn_8xb8-amp-lsj-200e_coco.py',
    detr='mmdet::detr/detr_r18_8xb2-500e_coco.py',
    deeplabv3='mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py',
    resnet='mmpretrain::resnet/resnet18_8xb32_in1k.py',
)


def model_of(name, names):
    cfg = get_config(CONFIGS[name]).model
    for part in every_dict(cfg):
        part.update({k: None for k in ('init_cfg', 'pretrained') if k in part})
        part.update(dict(num_classes=len(names)) if 'num_classes' in part else {})
        part.update(dict(type='BN') if 'SyncBN' in str(part.get('type')) else {})
    init_default_scope(CONFIGS[name].partition('::')[0])
    return MODELS.build(cfg).eval()


def by_class(name, model, count):
    """The outputs that follow the classes, each with them in its first dimension."""
    images = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    if name == 'mask_rcnn':
        head, features = model.roi_head, images[0, :1, :7, :7].expand(1, 256, 7, 7)
        scores, boxes = head.bbox_head(features)
        return [scores[0], boxes.view(count, 4), head.mask_head(features)[0]]
    if name == 'detr':
        return [model.bbox_head.fc_cls(images.flatten()[:256])]
    if name in ('deeplabv3', 'resnet'):
        return [model(images, mode='tensor')[0]]
    levels = model.bbox_head(model.extract_feat(images))[0]
    block = count + dict(ssd=1, yolov3=5).get(name, 0)
    anchors = [one.view(-1, block, *one.shape[2:]).transpose(0, 1) for one in levels]
    return [one.roll(-5, 0) if name == 'yolov3' else one for one in anchors]


@pytest.mark.parametrize('name', CONFIGS)
@pytest.mark.parametrize('grows', [True, False])
def test_each_class_keeps_its_outputs(name, grows):
    new_names, places = (NEW, PLACES) if grows else (('c', 'a', 'b'), [1, 2, 0])
    old, new = model_of(name, OLD), model_of(name, new_names)
    state, fresh = old.state_dict(), {k: v.clone() for k, v in new.state_dict().items()}
    rows = ClassRows(new, state, '', Names(OLD), Names(new_names))
    assert rows.is_complete
    rows.carry_over()
    new.load_state_dict(state)
    with torch.no_grad():
        pairs = zip(by_class(name, old, 3), by_class(name, new, len(new_names)))
        for before, after in pairs:
            others = range(len(new_names), len(after))  # the background, or the box
            torch.testing.assert_close(after[[*places, *others]], before)
    for key in rows.keys:
        is_fresh = (state[key] == fresh[key]).reshape(len(fresh[key]), -1).all(1)
        if key.endswith('weight'):
            assert is_fresh.sum() == len(fresh[key]) - len(old.state_dict()[key])


def detections(cfg, how='train'):
    """The scores of each of the first three classes, on main's set."""

    def keep(runner, batch_idx, data_batch, outputs):
        for one in outputs if not runner.train_loop.iter else ():
            found.append(one.pred_instances)

    found, runner = [], runner_of(cfg)
    runner.register_hook(Do(with_args=True, after_val_iter=keep))
    if how == 'train':  # which scores the weights as they are loaded
        runner.register_hook(Do(before_train=lambda runner: runner.val_loop.run()))
    getattr(runner, how)()
    return runner, found


def small_detector():
    cfg = only_main(narrowed('retinanet'))
    cfg.model.neck.out_channels = cfg.model.bbox_head.in_channels = 32
    cfg.model.bbox_head.feat_channels = 32
    cfg.model.test_cfg.update(
        nms_pre=10**5, max_per_img=10**5, nms=dict(type='nms', iou_threshold=1.0)
    )
    cfg.train_cfg.max_epochs = 1
    return cfg


def scores_of(instances, label):
    return instances.scores[instances.labels == label].sort().values


@pytest.mark.parametrize('written_by', ['omni', 'stock', 'stock, with its data gone'])
def test_a_detector_grows_by_a_class_and_finds_the_old_ones_as_before(written_by):
    cfg = small_detector()
    # Not the order of the file, which is the one that the stock loop trains in.
    cfg.train_dataloader.dataset.metainfo = dict(classes=('blue', 'red', 'green'))
    first = cfg.copy()
    if written_by != 'omni':
        first.train_cfg = dict(by_epoch=True, max_epochs=1)
    runner_of(first).train()
    checkpoint = CheckpointLoader.load_checkpoint('run/iter_4.pth')
    if 'gone' in written_by:
        checkpoint['meta']['cfg'] = checkpoint['meta']['cfg'].replace('data/', 'far/')
    torch.save(checkpoint, 'three.pth')
    cfg.load_from = 'three.pth'
    _, before = detections(cfg)

    data.write_boxes(web=('yellow', 'red'))
    cfg.train_cfg.sources = dict(web=dict(like='main', dataset=cfg.web_train))
    cfg.train_cfg.classes = ['green', 'yellow', 'red', 'blue']
    cfg.model.bbox_head.num_classes = 4
    if written_by == 'stock':
        cfg.train_dataloader.dataset.metainfo = dict(classes=FOUR)
    runner, after = detections(cfg)
    assert (
        "rows of 3 classes are carried over by name, in 'bbox_head.retina_cls'. New: "
        "'yellow'" in log_of(runner)
    )
    for old, new in zip(before, after):
        for was, label in enumerate([2, 0, 3]):
            torch.testing.assert_close(scores_of(new, label), scores_of(old, was))
        assert scores_of(new, 1).mean() == pytest.approx(0.01, rel=0.5)  # the prior


FOUR = (*data.MAIN, 'yellow')


def test_a_checkpoint_with_no_names_loads_as_in_mmengine(capsys):
    cfg = small_detector()
    torch.save(dict(state_dict=runner_of(cfg).model.state_dict()), 'bare.pth')
    cfg.load_from, cfg.train_cfg.classes, cfg.model.bbox_head.num_classes = (
        'bare.pth',
        FOUR,
        4,
    )
    runner_of(cfg).train()
    assert 'size mismatch for bbox_head.retina_cls.weight' in capsys.readouterr().out


def test_a_test_scores_a_grown_model_and_refuses_a_renamed_one():
    cfg = small_detector()
    (runner := runner_of(cfg)).train()
    cfg.load_from, cfg.model.bbox_head.num_classes = 'run/iter_4.pth', 4
    cfg.train_cfg.classes = FOUR[::-1]
    assert runner_of(cfg).test() == eval_history(runner)[-1]['metrics']
    cfg.train_cfg.classes = ['yellow', 'scarlet', 'green', 'blue']
    for stage in ('train', 'val', 'test'):
        cfg[f'{stage}_dataloader'].labels = dict(red=None)
    cfg.test_cfg = dict(type='OmniTestLoop')
    with pytest.raises(CheckpointError, match=r"classes=\['red', 'green', 'blue'\]"):
        runner_of(cfg).test()


def test_a_resume_under_other_classes_is_refused():
    runner_of(cfg := small_detector()).train()
    cfg.resume, cfg.train_cfg.classes = True, data.WEB
    with pytest.raises(
        CheckpointError, match=r"resume.*classes=\['red', 'green', 'blue'\]"
    ):
        runner_of(cfg).train()


@pytest.mark.parametrize('loaded_by', ['task', 'run', 'whole'])
def test_each_task_finds_its_rows(loaded_by):
    cfg = three_tasks()
    cfg.train_cfg.max_epochs = 1
    first = cfg if loaded_by == 'whole' else plain('resnet')
    (runner := runner_of(first)).train()
    head = runner.model.tasks['cls'].head if loaded_by == 'whole' else runner.model.head
    path = 'run/epoch_1.pth' if loaded_by == 'whole' else 'run/epoch_2.pth'
    (cfg.model.tasks.cls if loaded_by == 'task' else cfg).load_from = path

    cfg.train_cfg.classes = dict(cls=['red', 'yellow', 'blue', 'green'])
    with pytest.raises(ConfigError, match="task 'cls'.*4 classes") as caught:
        runner_of(cfg).train()
    runner, rows = runner_of(pasted(cfg, caught.value)), []
    note = Do(
        before_train=lambda r: rows.append(r.model.tasks['cls'].head.fc.weight.clone())
    )
    runner.register_hook(note)
    runner.train()
    assert rows[0][[2, 3, 0]].equal(head.fc.weight)


def stock_checkpoint_and_then(names):
    """The file that it was trained on is replaced, a minute later."""
    cfg = small_detector()
    first = cfg.copy()
    first.train_cfg = dict(by_epoch=True, max_epochs=1)
    rows = runner_of(first).train().bbox_head.retina_cls.weight.view(9, 3, -1)
    data.write_coco(TRAIN, 'data/coco/train2017', 8, names)
    os.utime(TRAIN, (time.time() + 60,) * 2)
    cfg.load_from, cfg.work_dir, cfg.train_cfg.max_epochs = 'run/iter_4.pth', 'new', 0
    cfg.train_dataloader.dataset.metainfo = dict(classes=names)
    cfg.model.bbox_head.num_classes = len(names)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    return cfg, rows


def test_other_data_at_a_stock_checkpoints_path_does_not_rename_its_rows():
    cfg, rows = stock_checkpoint_and_then(['blue'])
    with pytest.raises(CheckpointError, match='written since.*under another name'):
        runner_of(cfg).train()
    os.rename(TRAIN, 'data/coco/blue.json')
    cfg.train_dataloader.dataset.ann_file = 'blue.json'
    assert (
        runner_of(cfg).train().bbox_head.retina_cls.weight.view(9, -1).equal(rows[:, 2])
    )


def test_a_file_that_was_written_anew_with_more_classes_is_refused():
    cfg, _ = stock_checkpoint_and_then(sorted(FOUR))
    with pytest.raises(CheckpointError, match='written since and now has .blue.'):
        runner_of(cfg).train()
