"""A class trains under one label, and each set is scored in its own classes."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mmext_omni import ConfigError, eval_history

from ..toys import log_of
from . import data
from .configs import narrowed, with_oracle
from .running import runner_of


def trained(cfg):
    runner = runner_of(cfg)
    runner.train()
    return runner, eval_history(runner)[-1]['metrics']


def set_labels(cfg, labels):
    cfg.train_cfg.sources.web.labels = cfg.val_cfg.sources.web.labels = labels


@pytest.mark.parametrize('name', ['retinanet', 'yolox'])
@pytest.mark.parametrize('in_config', [True, False])
def test_boxes_by_name(name, in_config):
    cfg = with_oracle(name)
    if name == 'yolox':  # Mosaic would cut the squares' centres off
        cfg.train_dataloader.dataset.skip_type_keys = [
            'Mosaic',
            'RandomAffine',
            'YOLOXHSVRandomAug',
        ]
    if in_config:
        cfg.train_cfg.sources.web.dataset.metainfo = dict(classes=data.WEB)
        cfg.val_cfg.sources.web.dataloader.dataset.metainfo = dict(classes=data.WEB)
    runner, metrics = trained(cfg)
    assert runner.model.trained == {(0, 0), (1, 1), (2, 2)}
    assert (metrics['coco/bbox_mAP'], metrics['web/coco/bbox_mAP']) == (1, 1)
    assert "web CocoDataset data/web/train.json main's by name" in ' '.join(
        log_of(runner).split()
    )


def test_without_labels_the_order_of_the_annotation_file_gets_a_warning():
    cfg = with_oracle('retinanet')
    set_labels(cfg, None)
    runner, _ = trained(cfg)
    assert (2, 0) in runner.model.trained
    for subject in ("source 'web'", "evaluation set 'web'"):
        assert f"In {subject}, class 0 is 'blue'; in main, 'red'. Set" in log_of(runner)
    set_labels(cfg, 'own')
    assert "in main, 'red'" not in log_of(trained(cfg)[0]).split('\n\n')[-1]


@pytest.mark.parametrize(
    'evaluator', [None, dict(ann_file=None), dict(_delete_=True, type='VOCMetric')]
)
def test_boxes_that_are_renamed_and_dropped(evaluator):
    cfg = with_oracle('retinanet')
    data.write_boxes(web=('grey', 'blue', 'scarlet'))
    with pytest.raises(ConfigError, match="main has no class 'grey', 'scarlet'"):
        trained(cfg)
    set_labels(cfg, dict(scarlet='red', grey=None))
    cfg.val_cfg.sources.web.evaluator = evaluator
    pack = cfg.val_dataloader.dataset.pipeline[-1]
    pack.meta_keys = (*pack.meta_keys, 'instances')
    runner, metrics = trained(cfg)
    assert runner.model.trained == {(0, 0), (1, 1), (2, 2)}
    assert metrics.get('web/coco/bbox_mAP', metrics.get('web/pascal_voc/mAP')) == 1


def test_masks_lose_their_dropped_instances():
    cfg = with_oracle('retinanet')
    cfg.train_dataloader.dataset.pipeline[1].with_mask = True
    set_labels(cfg, dict(blue=None))
    source = runner_of(cfg).train_loop._plan.sources['web']
    instances = source.labels(source.dataset[0])['data_samples'].gt_instances
    assert (instances.labels.tolist(), len(instances.masks)) == ([0], 1)


def test_pixels():
    cfg = with_oracle('deeplabv3')
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[:] = [step for step in pipeline if step.type != 'PhotoMetricDistortion']
    runner, metrics = trained(cfg)
    kept = {pair for pair in runner.model.trained if pair[1] != 255}
    assert kept == {(0, 0), (1, 1), (10, 10)}
    assert len(kept) < len(runner.model.trained)
    assert metrics['mIoU'] == 100
    assert metrics['web/mIoU'] == pytest.approx(100, abs=2)  # JPEG blurs the edges


def test_folders_by_name_whatever_the_config_says():
    cfg = with_oracle('resnet')
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.metainfo = dict(classes=data.MAIN)
    runner, metrics = trained(cfg)
    assert runner.model.trained == {(0, 0), (1, 1), (2, 2)}
    assert metrics['accuracy/top1'] == metrics['web/accuracy/top1'] == 100


def test_a_row_whose_label_is_dropped_is_never_drawn_nor_scored():
    cfg = with_oracle('resnet', write_data=False)
    data.write_folders(web=('grey', 'scarlet', 'blue'))
    set_labels(cfg, dict(scarlet='red', grey=None))
    wrapped = dict(type='RepeatDataset', times=2, dataset=cfg.train_dataloader.dataset)
    cfg.train_dataloader.dataset = wrapped
    runner, metrics = trained(cfg)
    assert len(runner.train_loop.datasets['web']) == 2 * 4
    assert runner.model.trained == {(0, 0), (1, 1), (2, 2)}
    assert metrics['web/accuracy/top1'] == 100


def test_keypoints_of_another_kind_get_a_warning_and_cannot_go_by_name():
    cfg = narrowed('rtmpose')
    web = cfg.train_cfg.sources.web
    web.dataset.type = 'PoseTrack18Dataset'
    runner = runner_of(cfg)
    assert runner.train_loop.datasets['web'].metainfo['dataset_name'] == 'posetrack18'
    assert "keypoint 1 is 'head_bottom'; in main, 'left_eye'" in log_of(runner)
    web.labels = 'by_name'
    with pytest.raises(ConfigError, match='needs class names.*KeypointConverter'):
        runner_of(cfg).train()


def masks_of(classes, colours, kind='BaseSegDataset'):
    """A copy of Cityscapes' entry, on files with its suffixes."""
    image, mask = 'data/w/i/{}_leftImg8bit.png', 'data/w/m/{}_gtFine_labelTrainIds.png'
    data.write_stripes(image, mask, 4, colours)
    dataset = dict(data_root='data/w', data_prefix=dict(img_path='i', seg_map_path='m'))
    if kind:
        dataset.update(type=kind, img_suffix=image[11:], seg_map_suffix=mask[11:])
    return dict(dataset, metainfo=dict(classes=classes)) if classes else dataset


def with_masks(dataset, labels):
    cfg = with_oracle('deeplabv3')
    entry = dict(like='main', dataloader=dict(dataset=dataset), labels=labels)
    cfg.val_cfg.sources = dict(web=entry)
    return cfg


def test_a_copied_type_that_would_renumber_the_masks_is_refused():
    dataset = masks_of(('sky', 'road'), {0: 'blue', 1: 'red'}, kind=None)
    with pytest.raises(ConfigError, match="copied CityscapesDataset.*'BaseSegDataset'"):
        runner_of(with_masks(dataset, 'by_name')).val()


def test_names_that_were_only_copied_get_a_warning():
    runner = runner_of(with_masks(masks_of(None, {0: 'red'}, kind=None), 'by_name'))
    runner.val()
    assert "'web', labels='by_name' goes by names that were copied" in log_of(runner)


def test_masks_keep_their_numbers_when_a_class_is_dropped():
    dataset = masks_of(('kite', 'road'), {0: 'grey', 1: 'red'})
    mask = np.ones((data.SIDE, data.SIDE))
    cfg = with_masks(dataset, dict(kite=None))
    for number in range(4):  # all road, of which the model finds half
        data.save(f'data/w/m/{number}_gtFine_labelTrainIds.png', mask)
        pixels = np.repeat([data.RGB['red'], data.RGB['blue']], data.SIDE // 2, axis=0)
        data.save(f'data/w/i/{number}_leftImg8bit.png', mask[..., None] * pixels)
    cfg.val_cfg.sources.web.evaluator = dict(output_dir='saved')
    assert runner_of(cfg).val()['web/mIoU'] == 50
    assert set(np.unique(Image.open('saved/0_leftImg8bit.png'))) == {1, 255}


def test_classes_that_a_copy_writes_win_over_a_copied_metainfo():
    cfg = with_oracle('resnet')
    cfg.train_dataloader.dataset.metainfo = dict(classes=sorted(data.MAIN))
    Path('data/web/train/list.txt').write_text('red/1.jpg 0\ngreen/0.jpg 1')
    dataset = cfg.train_cfg.sources.web.dataset
    dataset.update(ann_file='list.txt', classes=['red', 'green'])
    assert trained(cfg)[0].model.trained == {(0, 0), (1, 1), (2, 2)}


def test_the_names_in_a_prompt_follow_the_labels():
    cfg = with_oracle('retinanet')
    cfg.train_cfg.sources.web.dataset.return_classes = True
    cfg.train_dataloader.dataset.pipeline[-1].meta_keys = ('text',)
    source = runner_of(cfg).train_loop._plan.sources['web']
    sample = source.labels(source.dataset[0])['data_samples']
    assert [sample.text[n] for n in sample.gt_instances.labels] == ['blue', 'red']


def test_a_set_goes_by_the_classes_that_were_trained():
    cfg = with_oracle('retinanet')
    coco = 'data/coco/annotations/instances_val2017.json'
    data.write_coco(coco, 'data/coco/val2017', 3, data.WEB)
    assert trained(cfg)[1]['web/coco/bbox_mAP'] == 1


@pytest.mark.parametrize('like', ['web', 'web.py'])
def test_a_copy_keeps_the_classes_that_its_original_chose(like):
    cfg, other = with_oracle('retinanet'), narrowed('retinanet')
    web = cfg.train_cfg.sources.web
    web.dataset.metainfo = dict(classes=('blue', 'red'))
    other.train_dataloader.dataset.update(web.dataset)
    other.dump('web.py')
    cfg.train_cfg.sources.again = dict(like=like, labels='by_name')
    dataset = runner_of(cfg).train_loop.datasets['again']
    assert tuple(dataset.metainfo['classes']) == ('blue', 'red')


def test_more_guesses_than_a_set_has_classes_are_refused():
    cfg = with_oracle('resnet')
    cfg.val_cfg.sources.web.evaluator.topk = (1, 3)
    with pytest.raises(ConfigError, match=r"'web'.*topk=\(1, 3\).*in 2 classes"):
        runner_of(cfg).val_loop  # noqa: B018
