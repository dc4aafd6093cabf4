"""Boxes in COCO files, whose categories may come in any order."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from mmengine.runner import CheckpointLoader

from mmext_omni import ConfigError
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import (
    ALL,
    TRAIN,
    VAL,
    edit_json,
    only_main,
    set_labels,
    sources_of,
    trained,
)
from tests.support.toolboxes.configs import narrowed, with_oracle
from tests.support.toolboxes.running import runner_of
from tests.support.toys import log_of

MAP, WEB_MAP = 'coco/bbox_mAP', 'web/coco/bbox_mAP'
FOUR = ('red', 'green', 'blue', 'yellow')


def detector(web=data.WEB, name='retinanet', colours=None):
    cfg = with_oracle(name)
    data.write_boxes(web=web)
    cfg.model.colours = colours
    return cfg


def list_classes(cfg, names):
    for stage in ('train', 'val', 'test'):
        cfg[f'{stage}_dataloader'].dataset.metainfo = dict(classes=names)


def labels_in(dataset):
    rows = map(dataset.get_data_info, range(len(dataset)))
    return [[one['bbox_label'] for one in row['instances']] for row in rows]


@pytest.mark.parametrize('name', ['retinanet', 'yolox'])
@pytest.mark.parametrize('in_config', [True, False])
def test_a_source_goes_by_name_unasked(name, in_config):
    cfg = detector(name=name)
    if name == 'yolox':  # Mosaic would cut the squares' centres off
        skipped = ['Mosaic', 'RandomAffine', 'YOLOXHSVRandomAug']
        cfg.train_dataloader.dataset.skip_type_keys = skipped
    if in_config:
        cfg.train_cfg.sources.web.dataset.metainfo = dict(classes=data.WEB)
        cfg.val_cfg.sources.web.dataloader.dataset.metainfo = dict(classes=data.WEB)
    runner, metrics = trained(cfg)
    assert runner.model.trained == ALL
    assert (metrics[MAP], metrics[WEB_MAP]) == (1, 1)


def test_own_keeps_the_numbers():
    cfg = detector()
    set_labels(cfg, 'own')
    assert trained(cfg)[0].model.trained == {*ALL, (2, 0), (0, 1), (1, 2)}


@pytest.mark.parametrize('loops', ['omni', 'stock'])
@pytest.mark.parametrize('renamed', [False, True])
def test_mains_validation_file_in_reverse(loops, renamed):
    cfg = detector() if loops == 'omni' else only_main(detector())
    names = ('blue', 'green', 'scarlet' if renamed else 'red')
    data.write_coco(VAL, 'data/coco/val2017', 3, names)
    if renamed:
        cfg.val_dataloader.labels = cfg.test_dataloader.labels = dict(scarlet='red')
    assert trained(cfg)[1][MAP] == 1


def test_a_stock_loop_stays_if_it_is_right():
    runner, metrics = trained(only_main(detector()))
    assert (type(runner.val_loop).__name__, metrics[MAP]) == ('ValLoop', 1)


@pytest.mark.parametrize('loops', ['omni', 'stock'])
@pytest.mark.parametrize('truth', ['file', 'samples', 'unsorted ids'])
def test_names_are_true_whatever_the_order_of_metainfo(loops, truth):
    # It takes green for red, and so finds no green.
    cfg = detector(colours=('scarlet', 'scarlet', 'blue'))
    cfg = cfg if loops == 'omni' else only_main(cfg)
    list_classes(cfg, ('green', 'blue', 'red'))
    cfg.val_evaluator.classwise = True
    if truth == 'samples':
        cfg.val_evaluator.ann_file = None
        cfg.val_dataloader.dataset.pipeline[-1].meta_keys += ('instances',)
    if truth == 'unsorted ids':

        def reverse_ids(content):
            for one in content['categories']:
                one['id'] = 9 - one['id']
            for one in content['annotations']:
                one['category_id'] = 9 - one['category_id']

        edit_json(VAL, reverse_ids)
    runner, metrics = trained(cfg)
    assert (metrics['coco/green_precision'], metrics['coco/blue_precision']) == (0, 1)
    meta = CheckpointLoader.load_checkpoint('run/iter_8.pth')['meta']
    assert meta['dataset_meta']['classes'] == data.MAIN
    assert runner.visualizer.dataset_meta['classes'] == data.MAIN


@pytest.mark.parametrize('way', ['union', 'metainfo', 'list'])
@pytest.mark.parametrize('loops', ['omni', 'stock'])
def test_a_class_that_only_the_other_source_has(way, loops):
    order = FOUR[::-1] if way == 'list' else FOUR
    cfg = detector(('yellow', 'red'), colours=order)
    if way == 'metainfo':
        list_classes(cfg, ('yellow', *data.MAIN))
    else:
        cfg.train_cfg.classes = list(order) if way == 'list' else way
    if loops == 'stock':
        cfg.val_cfg, cfg.test_cfg = {}, {}
    runner, metrics = trained(cfg)
    assert runner.model.trained == {*ALL, (3, 3)}
    assert metrics[MAP] == metrics.get(WEB_MAP, 1) == 1
    meta = CheckpointLoader.load_checkpoint('run/iter_8.pth')['meta']['dataset_meta']
    assert meta['classes'] == order and len(meta['palette']) == 4


def test_a_name_that_the_model_lacks_is_refused_with_the_ways_on():
    with pytest.raises(ConfigError) as caught:
        runner_of(detector(('Red', 'grey', 'greens'))).train()
    message = str(caught.value)
    assert message.startswith("source 'web': the model has no class 'Red', 'grey'")
    assert "labels={'Red': 'red', 'grey': None, 'greens': 'green'}" in message
    assert "classes='union'" in message and "labels='own'" in message


@pytest.mark.parametrize(
    'evaluator', [None, dict(ann_file=None), dict(_delete_=True, type='VOCMetric')]
)
@pytest.mark.parametrize(
    ('web', 'labels'),
    [
        (('grey', 'blue', 'scarlet'), dict(scarlet='red', grey=None)),
        (('scarlet', 'blue', 'red'), dict(scarlet='red')),
    ],
    ids=['dropped', 'merged'],
)
def test_renames_drops_and_merges(evaluator, web, labels):
    cfg = detector(web, colours=(*data.MAIN, 'grey'))
    set_labels(cfg, labels)
    cfg.val_cfg.sources.web.evaluator = evaluator
    cfg.val_dataloader.dataset.pipeline[-1].meta_keys += ('instances',)
    runner, metrics = trained(cfg)
    assert runner.model.trained == ALL
    assert metrics.get(WEB_MAP, metrics.get('web/pascal_voc/mAP')) == 1


def test_a_merged_class_is_scored_as_one_and_saved_under_its_files_id():
    cfg = detector(('scarlet', 'blue', 'red'), colours=('grey', 'scarlet', 'blue'))
    set_labels(cfg, dict(scarlet='red'))
    cfg.val_cfg.sources.web.evaluator = dict(classwise=True, outfile_prefix='web')
    metrics = runner_of(cfg).val()
    precisions = {
        k: v for k, v in metrics.items() if k.startswith('web/') and 'prec' in k
    }
    assert precisions == {'web/coco/red_precision': 0, 'web/coco/blue_precision': 1}
    saved = json.loads(Path('web.bbox.json').read_text())
    assert {one['category_id'] for one in saved} == {2}


def test_a_class_that_a_set_lacks_leaves_the_mean_a_number():
    cfg = detector(('green', 'red'))
    cfg.val_evaluator.classwise = True

    def remove_green(content):
        kept = (one for one in content['annotations'] if one['category_id'] != 2)
        content['annotations'] = list(kept)

    edit_json(VAL, remove_green)
    metrics = runner_of(cfg).val()
    assert np.isnan(metrics['coco/green_precision'])
    assert [metrics[f'mean/coco/{name}_precision'] for name in data.MAIN] == [1, 1, 1]


def one_class_an_image(names):
    """Web's file, with 8 images of these classes."""
    data.write_coco('data/web/train.json', 'data/web/images', 8, data.WEB)

    def keep_one(content):
        content['annotations'] = content['annotations'][::2]
        for one, name in zip(content['annotations'], names):
            one['category_id'] = data.WEB.index(name) + 1

    edit_json('data/web/train.json', keep_one)


def test_the_filter_sees_the_mapped_labels():
    cfg = detector()
    one_class_an_image(['blue'] * 5 + ['red', 'green', 'red'])
    set_labels(cfg, dict(blue=None))
    assert labels_in(sources_of(cfg)['web']) == [[0], [1], [0]]


def test_class_balancing_sees_the_mapped_labels():
    cfg = detector()
    one_class_an_image(['blue'] + ['red'] * 6 + ['green'])
    main = cfg.train_dataloader.dataset
    main.filter_cfg = None
    wrapper = dict(type='ClassBalancedDataset', oversample_thr=0.5, dataset=main)
    cfg.train_dataloader.dataset = wrapper
    set_labels(cfg, dict(blue=None))
    assert labels_in(sources_of(cfg)['web']) == [[], *[[0]] * 6, [1], [1]]


def test_each_dataset_in_a_concatenation_has_its_own_map():
    cfg = only_main(detector())
    main = cfg.train_dataloader.dataset
    parts = [main, {**main, **cfg.web_train}]
    cfg.train_dataloader.dataset = dict(type='ConcatDataset', datasets=parts)
    assert trained(cfg)[0].model.trained == ALL


@pytest.mark.parametrize('categories', ['listed', 'empty', 'missing'])
def test_a_source_of_background_images(categories):
    def empty(content):
        content['annotations'] = []
        if categories != 'listed':
            content['categories'] = []
        if categories == 'missing':
            del content['categories'], content['annotations']

    cfg = detector()
    edit_json('data/web/train.json', empty)
    way = r"'web'.*filter_empty_gt': True.*filter_cfg=dict\(filter_empty_gt=False\)"
    with pytest.raises(ConfigError, match=way):
        sources_of(cfg)
    cfg.train_cfg.sources.web.dataset.filter_cfg = dict(filter_empty_gt=False)
    assert labels_in(sources_of(cfg)['web']) == [[]] * 5


def as_roboflow(content, parent='shapes'):
    for one in content['categories']:
        one['supercategory'] = parent
    content['categories'].insert(0, dict(id=0, name=parent, supercategory='none'))


EXPORTS = dict(
    roboflow=as_roboflow,
    roboflow_of_one_name=lambda content: as_roboflow(content, 'red'),
    labelme=lambda c: c['categories'].insert(0, dict(id=0, name='_background_')),
    padded=lambda c: c['categories'][0].update(name=f' {c["categories"][0]["name"]} '),
    categories_first=lambda c: c.update(
        {k: c.pop(k) for k in ('images', 'annotations')}
    ),
    tags_on_images=lambda c: c['images'][0].update(categories=[dict(tag='day')]),
)


@pytest.mark.parametrize('export', EXPORTS)
def test_files_as_labelling_tools_export_them(export):
    cfg = detector()
    cfg.train_cfg.classes, cfg.val_evaluator.classwise = 'union', True
    for path in (TRAIN, VAL, 'data/web/train.json', 'data/web/val.json'):
        edit_json(path, EXPORTS[export])
    runner, metrics = trained(cfg)
    assert runner.train_dataloader.dataset.metainfo['classes'] == data.MAIN
    assert runner.model.trained == ALL
    assert metrics[MAP] == metrics[WEB_MAP] == metrics['mean/coco/red_precision'] == 1


@pytest.mark.parametrize(
    ('names', 'message'),
    [
        (
            ('Red', 'green', 'blue'),
            "have the class 'red', where its config lists 'Red'",
        ),
        (
            ('car', 'bus'),
            "lists the classes 'car', 'bus', but its files have only 'red'",
        ),
    ],
)
def test_a_list_that_loses_mains_objects_is_refused(names, message):
    list_classes(cfg := only_main(detector()), names)
    with pytest.raises(ConfigError, match=message):
        sources_of(cfg)


def test_masks_go_with_their_dropped_instances():
    cfg = detector()
    cfg.train_dataloader.dataset.pipeline[1].with_mask = True
    set_labels(cfg, dict(blue=None))
    instances = sources_of(cfg)['web'][0]['data_samples'].gt_instances
    assert (instances.labels.tolist(), len(instances.masks)) == ([0], 1)


def test_the_names_in_a_prompt_follow_the_labels():
    cfg = detector()
    cfg.train_cfg.sources.web.dataset.return_classes = True
    cfg.train_dataloader.dataset.pipeline[-1].meta_keys = ('text',)
    sample = sources_of(cfg)['web'][0]['data_samples']
    assert [sample.text[n] for n in sample.gt_instances.labels] == ['blue', 'red']


@pytest.mark.parametrize('like', ['web', 'web.py', 'main'])
def test_a_copy_keeps_the_classes_that_its_original_chose(like):
    cfg, other = detector(), narrowed('retinanet')
    web = cfg.train_cfg.sources.web
    web.dataset.metainfo = dict(classes=('blue', 'red'))
    other.train_dataloader.dataset.update(web.dataset)
    other.dump('web.py')
    if like == 'main':
        list_classes(cfg, ('blue', 'red'))
        only_main(cfg)
    cfg.train_cfg.sources.again = dict(like=like)
    dataset = sources_of(cfg)['again']
    names = dataset.metainfo['classes']
    assert {names[n] for row in labels_in(dataset) for n in row} == {'blue', 'red'}


def test_like_copies_labels_only_to_the_same_files():
    cfg = detector()
    set_labels(cfg, dict(blue=None))
    data.write_coco('data/web/more.json', 'data/web/images', 3, data.WEB)
    cfg.train_cfg.sources.same = dict(like='web', batch_size=1)
    cfg.train_cfg.sources.more = dict(like='web', dataset=dict(ann_file='more.json'))
    datasets = sources_of(cfg)
    has_blue = [
        any(2 in row for row in labels_in(datasets[n])) for n in ('same', 'more')
    ]
    assert has_blue == [False, True]


@pytest.mark.parametrize('stage', ['train', 'val'])
@pytest.mark.parametrize('key', ['ann_file', 'data_prefix.img'])
def test_an_absolute_path_that_data_root_does_not_move_is_refused(stage, key):
    cfg = detector()
    main = cfg[f'{stage}_dataloader'].dataset
    main.data_prefix.img = str(Path(main.data_root, main.data_prefix.img).absolute())
    main.ann_file = str(Path(main.data_root, main.ann_file).absolute())
    web = cfg[f'{stage}_cfg'].sources.web
    del (web.dataset if stage == 'train' else web.dataloader.dataset)[key.split('.')[0]]
    with pytest.raises(ConfigError, match=f"'web'.*like would keep {key}='/"):
        runner_of(cfg).train()


def test_a_subclass_that_numbers_in_its_own_way_is_believed():
    from mmdet.datasets import CocoDataset

    class Backwards(CocoDataset):
        def load_data_list(self):
            rows = super().load_data_list()
            self.cat_ids.reverse()
            for one in (one for row in rows for one in row['instances']):
                one['bbox_label'] = 2 - one['bbox_label']
            return rows

    cfg = detector()
    cfg.train_cfg.sources.web.dataset.type = Backwards
    assert labels_in(sources_of(cfg)['web'])[0] == [2, 0]


def test_a_field_that_is_not_known_is_refused():
    from mmdet.datasets import CocoDataset

    class WithParents(CocoDataset):
        def parse_data_info(self, raw):
            row = super().parse_data_info(raw)
            row['instances'] = [dict(one, parent_label=0) for one in row['instances']]
            return row

    cfg = detector()
    cfg.train_cfg.sources.web.dataset.type = WithParents
    with pytest.raises(ConfigError, match="'web'.*field 'parent_label'.*labels='own'"):
        sources_of(cfg)


def test_lvis_is_scored_by_name_and_takes_no_drops(monkeypatch):
    def as_lvis(content):
        for one in content['images']:
            url = f'http://images.cocodataset.org/{one["file_name"]}'
            one.update(
                coco_url=url, neg_category_ids=[], not_exhaustive_category_ids=[]
            )
        for one in content['categories']:
            one['frequency'] = 'f'

    monkeypatch.setattr(np, 'float', float, raising=False)  # which lvis still uses
    cfg = detector(('blue', 'scarlet', 'green'))
    edit_json('data/web/val.json', as_lvis)
    set_labels(cfg, dict(scarlet='red'))
    web = cfg.val_cfg.sources.web
    web.dataloader.dataset.type, web.evaluator = (
        'LVISV1Dataset',
        dict(type='LVISMetric'),
    )
    assert runner_of(cfg).val()['web/lvis/bbox_AP'] == 1
    web.labels = dict(scarlet=None)
    with pytest.raises(ConfigError, match="LVISMetric.*cannot drop 'scarlet'"):
        runner_of(cfg).val()


def test_the_table_shows_renames_and_drops():
    cfg = detector(('grey', 'blue', 'scarlet'))
    set_labels(cfg, dict(scarlet='red', grey=None))
    runner, _ = trained(cfg)
    table = (
        'class main web val val/web test test/web '
        '0 red yes scarlet yes scarlet yes scarlet '
        '1 green yes - yes - yes - '
        '2 blue yes yes yes yes yes yes '
        'dropped grey grey grey'
    )
    assert ' '.join(log_of(runner).split()).count(table) == 1
    rows = list(csv.DictReader(Path('run/classes.csv').read_text().splitlines()))
    assert [(row['class'], row['web']) for row in rows] == [
        ('red', 'scarlet'),
        ('green', ''),
        ('blue', 'blue'),
        ('(dropped)', 'grey'),
    ]


def test_a_loader_that_a_hook_assigns_is_mapped_too():
    from tests.support.toys import Do

    def switch(runner):
        loader = runner.build_dataloader(runner.cfg.train_dataloader)
        runner.train_loop.dataloader = loader

    cfg = only_main(detector(colours=data.WEB))
    cfg.train_cfg.classes = list(data.WEB)
    (runner := runner_of(cfg)).register_hook(Do(before_train_epoch=switch))
    runner.train()
    assert runner.model.trained == ALL


def test_mains_set_may_not_hide_a_class_that_the_union_adds():
    cfg = detector(('yellow', 'red'), colours=FOUR)
    cfg.train_cfg.classes = 'union'
    data.write_coco(VAL, 'data/coco/val2017', 4, FOUR)
    with pytest.raises(ConfigError, match="model's 'yellow'.*would not be scored"):
        sources_of(cfg)
    for stage in ('val', 'test'):
        cfg[f'{stage}_dataloader'].dataset.metainfo = dict(classes=FOUR)
    assert trained(cfg)[1][MAP] == 1


def test_the_line_for_mains_set_has_mains_renames():
    cfg = only_main(detector())
    cfg.train_dataloader.labels = dict(red='warm', green='warm')
    cfg.train_cfg.classes = ['warm', 'blue']
    with pytest.raises(ConfigError, match="labels={'red': 'warm', 'green': 'warm'}"):
        sources_of(cfg)


def test_a_source_that_drops_every_class_trains_as_background():
    cfg = detector(('yellow',))
    cfg.val_cfg.sources = cfg.test_cfg.sources = {}
    cfg.train_cfg.sources.web.labels = dict(yellow=None)
    with pytest.raises(ConfigError, match='filter_empty_gt=False'):
        sources_of(cfg)
    cfg.train_cfg.sources.web.dataset.filter_cfg = dict(filter_empty_gt=False)
    assert labels_in(sources_of(cfg)['web']) == [[]] * 5
