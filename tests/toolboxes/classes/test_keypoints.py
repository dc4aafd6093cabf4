"""Keypoints go by name, and flips swap the model's pairs."""

from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config
from mmengine.registry import MODELS
from mmengine.structures import InstanceData
from mmpose.datasets import CocoDataset

from mmext_omni import ConfigError
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import (
    edit_json,
    pasted,
    set_labels,
    sources_of,
    trained,
)
from tests.support.toolboxes.configs import narrowed
from tests.support.toolboxes.oracles import Oracle
from tests.support.toolboxes.running import runner_of, script_of

DATASETS = script_of('mmpose', '').with_name('configs') / '_base_/datasets'


def names_of(dataset):
    points = Config.fromfile(DATASETS / f'{dataset}.py').dataset_info.keypoint_info
    return [point.name for point in points.values()]


COCO, AIC = names_of('coco'), names_of('aic')
ALL = [*COCO, 'head_top', 'neck']


def place_of(name, box):
    """Each name has its own place in its box."""
    return [box[0] + 2 * ALL.index(name) + 1, box[1] + 7 * ALL.index(name) % 40]


def write(path, names, in_file=False):
    def rewrite(content):
        for one in content['annotations']:
            points = [[*place_of(name, one['bbox']), 2] for name in names]
            one.update(keypoints=np.ravel(points).tolist(), num_keypoints=len(names))
        content['categories'][0].update(dict(keypoints=names) if in_file else {})

    edit_json(path, rewrite)


@MODELS.register_module()
class PoseOracle(Oracle):
    def __init__(self, names, **settings):
        super().__init__('mmpose')
        self.names = names

    def predict(self, sample):
        points = [place_of(name, sample.raw_ann_info['bbox']) for name in self.names]
        sample.pred_instances = InstanceData(
            keypoints=np.array([points], float),
            keypoint_scores=np.ones((1, len(points))),
        )
        return sample


def pose(web=AIC, kind='AicDataset', oracle=COCO, in_file=False):
    cfg = narrowed('rtmpose')
    for path in Path('data/coco/annotations').glob('person_*'):
        write(path, COCO)
    for part in ('train', 'val'):
        write(f'data/web/{part}.json', web, in_file)
    if kind:
        cfg.train_cfg.sources.web.dataset.type = kind
        for loop in (cfg.val_cfg, cfg.test_cfg):
            loop.sources.web.dataloader.dataset.type = kind
    cfg.default_hooks.checkpoint.save_best = None
    if oracle:
        cfg.model = dict(type='PoseOracle', names=oracle)
        cfg.custom_hooks, cfg.optim_wrapper = [], dict(optimizer=dict(type='SGD', lr=0))
    return cfg


def flipped(cfg):
    """The names that web's first sample has in each channel, after a flip."""
    pipeline = cfg.train_dataloader.dataset.pipeline
    flip = next(n for n, step in enumerate(pipeline) if step.type == 'RandomFlip')
    pipeline[flip:] = [dict(type='RandomFlip', prob=1.0)]
    sample = sources_of(cfg)['web'][0]
    box, visible = sample['raw_ann_info']['bbox'], sample['keypoints_visible']
    by_place = {tuple(place_of(name, box)): name for name in ALL}
    points = zip(sample['keypoints'][0], visible.reshape(len(visible[0]), -1)[:, 0])
    return [by_place[data.SIDE - 1 - x, y] if seen else None for (x, y), seen in points]


def mirror(name):
    side, _, part = name.partition('_')
    return dict(left=f'right_{part}', right=f'left_{part}').get(side, name)


@pytest.mark.parametrize('in_file', [False, True])
def test_another_order_needs_no_converter(in_file):
    cfg = pose(COCO[::-1], None, in_file=in_file)
    if not in_file:
        info = Config.fromfile(DATASETS / 'coco.py').dataset_info.to_dict()
        points = reversed(info['keypoint_info'].values())
        info.update(keypoint_info=dict(enumerate(points)), sigmas=info['sigmas'][::-1])
        cfg.train_cfg.sources.web.dataset.metainfo = info
        cfg.val_cfg.sources.web.dataloader.dataset.metainfo = info
    assert runner_of(cfg).val()['web/coco/AP'] == 1
    assert flipped(cfg) == list(map(mirror, COCO))


def test_keypoints_that_the_model_lacks_are_refused_or_dropped():
    cfg = pose()
    with pytest.raises(ConfigError, match="no keypoint 'head_top', 'neck'"):
        sources_of(cfg)
    set_labels(cfg, dict(head_top=None, neck=None))
    cfg.val_cfg.sources.web.evaluator = [dict(type='CocoMetric'), dict(type='EPE')]
    metrics = runner_of(cfg).val()
    assert (metrics['coco/AP'], metrics['web/coco/AP'], metrics['web/EPE']) == (1, 1, 0)
    assert flipped(cfg) == [mirror(name) if name in AIC else None for name in COCO]


def test_a_union_scores_each_set_on_its_own_keypoints():
    cfg = pose(oracle=ALL)
    cfg.train_cfg.classes = 'union'
    runner, metrics = trained(cfg)
    assert metrics['coco/AP'] == metrics['web/coco/AP'] == 1
    meta = runner.train_dataloader.dataset.metainfo
    assert [ALL[n] for n in meta['flip_indices']] == list(map(mirror, ALL))
    assert len(meta['sigmas']) == len(meta['keypoint_colors']) == 19
    assert (17, 18) in meta['skeleton_links']


def test_rtmpose_gives_no_weight_to_what_a_source_lacks():
    cfg = pose(oracle=None)
    cfg.train_cfg.update(classes='union', max_epochs=1)
    with pytest.raises(ConfigError, match='19 keypoints.*out_channels is 17') as caught:
        sources_of(cfg)
    runner, metrics = trained(pasted(cfg, caught.value))
    assert {'coco/AP', 'web/coco/AP'} < set(metrics)
    for name, own in dict(main=COCO, web=AIC).items():
        samples = (runner.train_loop.datasets[name][row % 5] for row in range(20))
        weights = sum(
            s['data_samples'].gt_instance_labels.keypoint_weights for s in samples
        )
        assert (weights[0] > 0).tolist() == [point in own for point in ALL]


@pytest.mark.parametrize('labels', [None, 'own'])
def test_a_converter_before_a_flip_is_refused(labels):
    cfg = pose(COCO[::-1], None)
    mapping = [(16 - n, n) for n in range(17)]
    converter = dict(type='KeypointConverter', num_keypoints=17, mapping=mapping)
    web, pipeline = cfg.train_cfg.sources.web, cfg.train_dataloader.dataset.pipeline
    web.dataset.pipeline, web.labels = [converter, *pipeline], labels
    with pytest.raises(ConfigError, match="'web'.*KeypointConverter.*Remove it"):
        sources_of(cfg)


def test_half_a_pair_is_refused():
    cfg = pose()
    cfg.train_cfg.classes = ['nose', 'left_eye']
    with pytest.raises(ConfigError, match="swaps 'left_eye' with 'right_eye'"):
        sources_of(cfg)


def test_a_file_with_other_keypoints_than_its_copied_type_is_refused():
    with pytest.raises(ConfigError, match='has 14 keypoints.*metainfo names 17'):
        sources_of(pose(kind=None))


def test_a_metric_that_counts_on_fixed_keypoints_takes_no_drops():
    cfg = pose()
    set_labels(cfg, dict(head_top=None, neck=None))
    cfg.val_cfg.sources.web.evaluator = [dict(type='PCKAccuracy', norm_item='torso')]
    with pytest.raises(ConfigError, match="PCKAccuracy.*cannot drop 'head_top'"):
        runner_of(cfg).val()


def test_mmposes_own_way_to_combine_datasets_stays_as_it_is():
    cfg = pose()
    main = cfg.train_dataloader.dataset
    mapping = [(AIC.index(name), ALL.index(name)) for name in AIC]
    convert = [dict(type='KeypointConverter', num_keypoints=19, mapping=mapping)]
    cfg.train_dataloader.dataset = dict(
        type='CombinedDataset',
        metainfo=dict(from_file=str(DATASETS / 'coco_aic.py')),
        datasets=[{**main, **cfg.train_cfg.sources.web.dataset, 'pipeline': convert}],
        pipeline=main.pipeline,
    )
    cfg.model.test_cfg = dict(output_keypoint_indices=list(range(17)))
    cfg.train_cfg.sources, cfg.val_cfg, cfg.test_cfg = {}, {}, {}
    runner, metrics = trained(cfg)
    assert isinstance(runner.val_dataloader.dataset, CocoDataset)
    assert (type(runner.val_loop).__name__, metrics['coco/AP']) == ('ValLoop', 1)


def test_a_set_with_other_keypoints_keeps_its_boxes_and_their_scores():
    cfg = pose(oracle=ALL)
    cfg.train_cfg.classes, scored = 'union', []
    cfg.val_cfg.sources.web.evaluator = [dict(type='PCKAccuracy')]
    runner = runner_of(cfg)
    metric = runner.val_evaluator.metrics[0]
    process = metric.process
    metric.process = lambda batch, samples: (
        scored.extend(samples),
        process(batch, samples),
    )
    assert runner.val()['web/PCK'] == 1
    assert all('bbox_scores' in one['gt_instances'] for one in scored) and scored


@pytest.mark.parametrize('spell', [str.title, lambda name: name.replace('_', ' ')])
def test_the_files_order_holds_whatever_its_spelling(spell):
    cfg = pose(COCO[::-1], None, in_file=True)
    path = 'data/coco/annotations/person_keypoints_val2017.json'
    write(path, COCO[::-1])
    spelt = dict(keypoints=list(map(spell, COCO[::-1])))
    edit_json(path, lambda content: content['categories'][0].update(spelt))
    assert runner_of(cfg).val()['coco/AP'] == 1


def test_a_name_that_is_no_spelling_of_the_models_is_refused_in_another_order():
    cfg = pose(COCO[::-1], None, in_file=True)
    spelt = dict(keypoints=[*COCO[:0:-1], 'snout'])
    path = 'data/coco/annotations/person_keypoints_val2017.json'
    edit_json(path, lambda content: content['categories'][0].update(spelt))
    with pytest.raises(ConfigError, match="no keypoint 'snout'"):
        runner_of(cfg).val()


def test_a_set_with_drops_is_scored_by_the_copied_metric():
    set_labels(cfg := pose(), dict(head_top=None, neck=None))
    assert runner_of(cfg).val()['web/coco/AP'] == 1


def test_a_bottom_up_codec_refuses_a_source_that_lacks_keypoints():
    set_labels(cfg := pose(), dict(head_top=None, neck=None))
    codec = dict(input_size=(64, 64), heatmap_size=(16, 16), root_type='kpt_center')
    step = dict(type='GenerateTarget', encoder=dict(codec, type='DecoupledHeatmap'))
    cfg.train_dataloader.dataset.pipeline[-2] = step
    with pytest.raises(ConfigError, match="'web'.*lacks .*'nose'.*DecoupledHeatmap"):
        sources_of(cfg)
