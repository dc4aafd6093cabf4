"""Masks, which hold only numbers."""

import numpy as np
import pytest
from mmcv.transforms import BaseTransform
from mmseg.datasets import BaseSegDataset
from PIL import Image

from mmext_omni import ConfigError, SampleError
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import ALL, only_main, pasted, sources_of, trained
from tests.support.toolboxes.configs import narrowed, with_oracle
from tests.support.toolboxes.running import runner_of

STRIPES = {0: 'red', 1: 'green', 2: 'blue'}


def masks(folder, colours, classes=None, count=4, **settings):
    """The dataset of a folder in which each value has this colour."""
    data.write_stripes(f'{folder}/i/{{}}.png', f'{folder}/m/{{}}.png', count, colours)
    dataset = dict(data_root=folder, **settings)
    return dict(dataset, metainfo=dict(classes=classes)) if classes else dataset


def segmentor(main=STRIPES, make=with_oracle, **settings):
    """Main is red, green and blue, in a dataset of no special type."""
    cfg = only_main(make('deeplabv3', write_data=False))
    cfg.val_cfg = dict(type='OmniValLoop', sources={})
    dataset = masks('main', main, data.MAIN, type='BaseSegDataset', **settings)
    for stage in ('train', 'val', 'test'):
        own = cfg[f'{stage}_dataloader'].dataset
        own.update(dataset, img_suffix='.png')
        own.data_prefix = dict(img_path='i', seg_map_path='m')
        own.pipeline = [one for one in own.pipeline if 'Photo' not in one.type]
    if make is with_oracle:
        cfg.model.colours = data.MAIN
    return cfg


def add_web(cfg, dataset, **keys):
    cfg.train_cfg.sources = dict(web=dict(like='main', dataset=dataset, **keys))
    cfg.val_cfg.sources = dict(
        web=dict(like='main', dataloader=dict(dataset=dataset), **keys)
    )
    return cfg


def labelled(runner, void=255):
    return {pair for pair in runner.model.trained if pair[1] != void}


def test_the_example_renames_and_drops():
    cfg = with_oracle('deeplabv3')
    pipeline = cfg.train_dataloader.dataset.pipeline
    pipeline[:] = [step for step in pipeline if step.type != 'PhotoMetricDistortion']
    runner, metrics = trained(cfg)
    assert labelled(runner) == {(0, 0), (1, 1), (10, 10)} != runner.model.trained
    assert metrics['mIoU'] == 100
    assert metrics['web/mIoU'] == pytest.approx(100, abs=2)  # JPEG blurs the edges


def test_a_union_and_a_merge():
    web = masks(
        'web', {0: 'yellow', 1: 'red', 2: 'scarlet'}, ('yellow', 'red', 'scarlet')
    )
    cfg = add_web(segmentor(), web, labels=dict(scarlet='red'))
    cfg.train_cfg.classes, cfg.model.colours = 'union', (*data.MAIN, 'yellow')
    cfg.val_evaluator.nan_to_num = 0
    runner, metrics = trained(cfg)
    assert labelled(runner) == {*ALL, (3, 3)}
    assert metrics['mIoU'] == metrics['web/mIoU'] == 100


@pytest.mark.parametrize('where', ['train', 'val', 'main'])
@pytest.mark.parametrize(
    ('colours', 'message'),
    [
        ({0: 'red', 255: 'green'}, r'web/m/\d.png has the value 255'),
        (
            {0: 'red', 1: 'green', 38: 'blue'},
            r'web/m/\d.png has pixels that load as 38',
        ),
    ],
    ids=['0 and 255', 'nameless'],
)
def test_values_with_no_name_are_refused(where, colours, message):
    web = masks('web', colours, ('red', 'green'))
    cfg = add_web(segmentor(), web)
    if where == 'main':
        only_main(cfg).train_dataloader.dataset.update(web)
        cfg.train_cfg.classes = data.MAIN
    else:
        cfg['val_cfg' if where == 'train' else 'train_cfg'].sources = {}
    with pytest.raises(ConfigError, match=message):
        runner_of(cfg).train_loop  # noqa: B018


def test_a_value_in_a_mask_that_was_not_sampled_stops_the_run():
    cfg = add_web(segmentor(), masks('web', {0: 'blue', 1: 'red'}, ('blue', 'red'), 70))
    data.save('web/m/1.png', np.full((data.SIDE, data.SIDE), 2))
    cfg.train_cfg.update(max_iters=40, val_interval=40)
    with pytest.raises(SampleError, match='web/m/1.png has pixels that load as 2'):
        runner_of(cfg).train()


@pytest.mark.parametrize('void', [3, 255])
@pytest.mark.parametrize('on_heads', [True, False])
def test_void_is_converted(void, on_heads):
    web = masks('web', {0: 'blue', 1: 'red', 2: 'green', void: 'grey'}, data.WEB)
    cfg = add_web(segmentor({**STRIPES, 3: 'grey'}), web)
    cfg.val_evaluator.ignore_index = 3
    if on_heads:
        cfg.model.decode_head = dict(ignore_index=3)
    runner, metrics = trained(cfg)
    assert labelled(runner, 3 if on_heads else 255) == ALL
    assert metrics['mIoU'] == metrics['web/mIoU'] == 100


def test_a_class_with_the_number_of_the_models_void_is_trained_and_scored():
    colours = {0: 'scarlet', 1: 'green', 2: 'red', 3: 'blue'}
    web = masks('web', colours, tuple(colours.values()))
    cfg = add_web(segmentor({**STRIPES, 3: 'grey'}), web, labels=dict(scarlet='red'))
    cfg.val_evaluator.ignore_index, cfg.model.decode_head = 3, dict(ignore_index=3)
    assert labelled(trained(cfg)[0], 3) == ALL
    cfg.model.colours = ('red', 'green', 'green')
    assert runner_of(cfg).val()['web/mAcc'] == pytest.approx(200 / 3, abs=0.01)


def test_a_class_that_the_metric_ignores_is_ignored_in_every_order():
    cfg = add_web(segmentor(), masks('web', dict(enumerate(data.WEB)), data.WEB))
    cfg.val_evaluator.ignore_index, cfg.model.colours = 0, ('green', 'grey', 'blue')
    metrics = runner_of(cfg).val()
    assert metrics['aAcc'] == metrics['web/aAcc'] == 50


def test_deeplab_trains_with_a_void_of_three_until_a_class_takes_that_number():
    web = masks('web', {0: 'blue', 1: 'yellow', 255: 'grey'}, ('blue', 'yellow'))
    cfg = segmentor({**STRIPES, 3: 'grey'}, narrowed, ignore_index=3)
    add_web(cfg, web, labels=dict(yellow=None)).train_cfg.max_iters = 2
    for head in (cfg.model.decode_head, cfg.model.auxiliary_head):
        head.update(num_classes=3, ignore_index=3)
    cfg.model.data_preprocessor.seg_pad_val = 3
    assert np.isfinite(trained(cfg)[1]['web/mIoU'])

    add_web(cfg, web).train_cfg.classes = 'union'
    cfg.model.decode_head.loss_decode.class_weight = [0.5, 2.0, 3.0]
    with pytest.raises(ConfigError, match='decode_head.ignore_index is 3') as caught:
        trained(cfg)
    model = runner_of(pasted(cfg, caught.value)).train_loop.runner.model
    assert (model.decode_head.num_classes, model.auxiliary_head.ignore_index) == (
        4,
        255,
    )
    assert model.decode_head.loss_decode.class_weight == [0.5, 2.0, 3.0, 1.0]
    assert (model.data_preprocessor.seg_pad_val, len(model.data_preprocessor.mean)) == (
        255,
        3,
    )


@pytest.mark.parametrize('in_pipeline', [False, True])
def test_reduce_zero_label_is_not_copied_to_other_masks(in_pipeline):
    cfg = segmentor(
        {0: 'grey', 1: 'red', 2: 'green', 3: 'blue'}, reduce_zero_label=True
    )
    for loader in (cfg.train_dataloader, cfg.val_dataloader) * in_pipeline:
        for step in loader.dataset.pipeline:
            step.update(dict(reduce_zero_label=True) if 'Annot' in step.type else {})
    runner, metrics = trained(
        add_web(cfg, masks('web', dict(enumerate(data.WEB)), data.WEB))
    )
    assert (labelled(runner), metrics['mIoU'], metrics['web/mIoU']) == (ALL, 100, 100)

    for colours, message in [
        ({1: 'blue', 2: 'red'}, 'reduce_zero_label=False or True'),
        ({1: 'blue', 2: 'red', 3: 'green'}, 'give it reduce_zero_label=True'),
    ]:
        add_web(cfg, web := masks('web', colours, data.WEB))
        with pytest.raises(ConfigError, match=message):
            trained(cfg)
    assert (
        trained(add_web(cfg, dict(web, reduce_zero_label=True)))[1]['web/mIoU'] == 100
    )


@pytest.mark.parametrize('labels', [None, 'by_name', dict(blue=None)])
@pytest.mark.parametrize('stage', ['train', 'val'])
def test_names_that_were_only_copied_are_refused(labels, stage):
    cfg = add_web(segmentor(), masks('web', STRIPES), labels=labels)
    cfg['val_cfg' if stage == 'train' else 'train_cfg'].sources = {}
    with pytest.raises(ConfigError, match="'web'.*like copied its class names.*'own'"):
        runner_of(cfg).train()


def test_copied_names_hold_for_own_numbers_and_for_the_same_masks():
    cfg = add_web(segmentor(), masks('web', STRIPES), labels='own')
    cfg.train_cfg.sources.part = dict(like='main', dataset=dict(indices=2))
    runner, metrics = trained(cfg)
    assert (labelled(runner), metrics['web/mIoU']) == (ALL, 100)


def test_a_type_with_names_of_its_own_is_not_given_mains():
    web = masks(
        'web', {0: 'red', 1: 'green'}, type='ChaseDB1Dataset', seg_map_suffix='.png'
    )
    cfg = add_web(segmentor(), web, labels=dict(background='red', vessel='green'))
    assert trained(cfg)[1]['web/mIoU'] == 100


def test_a_copied_type_that_would_renumber_the_masks_is_refused():
    cfg = with_oracle('deeplabv3')
    del cfg.train_cfg.sources.web.dataset['type']
    with pytest.raises(ConfigError, match="copied CityscapesDataset.*'BaseSegDataset'"):
        sources_of(cfg)


def test_saved_masks_keep_the_sets_numbers_and_a_foreign_pixel_is_a_miss():
    web = masks('web', {0: 'grey', 1: 'red'}, ('kite', 'red', 'green'))
    cfg = add_web(segmentor(), web, labels=dict(kite=None))
    for number in range(4):  # all red, of which the model finds half
        data.save(f'web/m/{number}.png', mask := np.ones((data.SIDE, data.SIDE)))
        pixels = np.repeat([data.RGB['red'], data.RGB['blue']], data.SIDE // 2, axis=0)
        data.save(f'web/i/{number}.png', mask[..., None] * pixels)
    cfg.val_cfg.sources.web.evaluator = dict(output_dir='saved')
    assert runner_of(cfg).val()['web/mIoU'] == 50
    assert set(np.unique(Image.open('saved/0.png'))) == {1, 255}


class Binarize(BaseTransform):
    def transform(self, results):
        return dict(results, gt_seg_map=results['gt_seg_map'] // 255)


def test_a_users_transform_makes_the_labels_before_they_are_mapped():
    cfg = segmentor()
    pipeline = list(cfg.train_dataloader.dataset.pipeline)
    pipeline.insert(3, dict(type=Binarize))
    web = masks('web', {0: 'blue', 255: 'red'}, ('blue', 'red'), pipeline=pipeline)
    cfg.train_cfg.sources = dict(web=dict(like='main', dataset=web))
    assert labelled(trained(cfg)[0]) == ALL


def test_masks_of_more_classes_than_a_byte_holds():
    cfg = add_web(segmentor(), masks('web', {0: 'blue', 1: 'red'}, ('blue', 'red')))
    cfg.train_cfg.classes = [*map(str, range(300)), *data.MAIN]
    cfg.model.decode_head = dict(ignore_index=-1)
    values = sources_of(cfg)['web'][0]['data_samples'].gt_sem_seg.data.unique()
    assert values.tolist() == [300, 302]


class RunsItsPipeline(BaseSegDataset):
    def __getitem__(self, row):
        return self.pipeline(self.get_data_info(row))


def test_a_dataset_that_runs_its_pipeline_itself():
    web = masks('web', dict(enumerate(data.WEB)), data.WEB, type=RunsItsPipeline)
    runner, metrics = trained(add_web(segmentor(), web))
    assert (labelled(runner), metrics['web/mIoU']) == (ALL, 100)


def test_padding_with_a_void_that_has_become_a_class_is_refused():
    cfg = add_web(segmentor(), masks('web', {0: 'yellow', 1: 'red'}, ('yellow', 'red')))
    cfg.train_cfg.classes = 'union'
    rotate = dict(type='RandomRotate', prob=1, degree=30, seg_pad_val=3)
    cfg.train_dataloader.dataset.pipeline.insert(-1, rotate)
    with pytest.raises(ConfigError, match="seg_pad_val=3.*class 'yellow'.*give it 255"):
        sources_of(cfg)


def test_masks_with_another_suffix_are_other_masks():
    main = {0: 'grey', 1: 'red', 2: 'green', 3: 'blue'}
    cfg = segmentor(main, reduce_zero_label=True)
    data.write_stripes('main/j/{}.png', 'main/m/{}_b.png', 4, dict(enumerate(data.WEB)))
    web = dict(data_prefix=dict(img_path='j'), seg_map_suffix='_b.png')
    runner, metrics = trained(add_web(cfg, dict(web, metainfo=dict(classes=data.WEB))))
    assert (labelled(runner), metrics['web/mIoU']) == (ALL, 100)


def test_masks_are_checked_under_test_time_augmentation():
    cfg = add_web(segmentor(), masks('web', {0: 'red', 255: 'green'}, ('red', 'green')))
    cfg.train_cfg.sources, cfg.val_dataloader.dataset.pipeline = {}, cfg.tta_pipeline
    with pytest.raises(ConfigError, match=r'web/m/\d.png has the value 255'):
        runner_of(cfg).val()


def test_weights_for_one_class_more_are_not_taken_for_a_backgrounds():
    cfg = segmentor(make=narrowed)
    cfg.train_dataloader.labels, cfg.train_cfg.classes = dict(blue=None), data.MAIN[:2]
    cfg.model.decode_head.loss_decode.class_weight = [1.0, 2.0, 3.0]
    with pytest.raises(ConfigError, match=r'class_weight=\[1.0, 2.0\]'):
        sources_of(cfg)
