"""mmaction2's TSN, on folders of frames."""

from pathlib import Path

import pytest
import torch
from mmengine.hub import get_config

from mmext_omni import ConfigError
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import pasted, sources_of
from tests.support.toolboxes.others import TSN
from tests.support.toolboxes.running import runner_of
from tests.support.toys import Do


def frames(root, classes, videos):
    """Each video has the colour of its first label."""
    for number, labels in enumerate(videos):
        data.save(
            f'{root}/{number}/img_00001.jpg',
            data.noise(0) * 0 + data.RGB[classes[labels[0]]],
        )
    lines = (f'{n} 1 {" ".join(map(str, labels))}' for n, labels in enumerate(videos))
    Path(root, 'list.txt').write_text('\n'.join(lines))
    return dict(data_root=root, metainfo=dict(classes=classes))


def tsn(web, multi_class):
    cfg = get_config(TSN)
    cfg.pop('model_path', None)
    cfg.model.backbone.update(depth=18, pretrained=None)
    cfg.model.cls_head.update(in_channels=512, num_classes=3, topk=(1,))
    if multi_class:
        cfg.model.cls_head.update(
            multi_class=True, loss_cls=dict(type='BCELossWithLogits')
        )
    pipeline = [
        dict(type='SampleFrames', clip_len=1),
        dict(type='RawFrameDecode'),
        dict(type='FormatShape', input_format='NCHW'),
        dict(type='PackActionInputs'),
    ]
    dataset = dict(
        frames('main', data.MAIN, [[0], [1], [2], [0]]),
        type='RawframeDataset',
        ann_file='list.txt',
        pipeline=pipeline,
        multi_class=multi_class,
        num_classes=3,
    )
    cfg.train_dataloader = dict(
        dataset=dataset,
        batch_size=2,
        drop_last=True,
        sampler=dict(type='DefaultSampler'),
    )
    cfg.val_dataloader = dict(dataset=dataset, sampler=dict(type='DefaultSampler'))
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    sources = dict(web=dict(like='main', dataset=web))
    cfg.train_cfg = dict(type='OmniEpochTrainLoop', max_epochs=1, sources=sources)
    sets = dict(web=dict(like='main', dataloader=dict(dataset=web)))
    cfg.val_cfg = dict(type='OmniValLoop', sources=sets)
    cfg.default_hooks.checkpoint = None
    return cfg


def test_the_places_of_a_one_hot_are_mapped_and_dropped_rows_are_never_drawn():
    web = frames('web', ('blue', 'grey', 'red', 'green'), [[0, 2], [1], [3, 1], [2]])
    cfg = tsn(dict(web, num_classes=4), multi_class=True)
    cfg.train_cfg.sources.web.labels = cfg.val_cfg.sources.web.labels = dict(grey=None)
    cfg.val_evaluator = dict(type='AccMetric', metric_list=('mean_average_precision',))
    labels = [one['data_samples'].gt_label.tolist() for one in sources_of(cfg)['web']]
    assert labels == [[1, 0, 1], [0, 1, 0], [1, 0, 0]]
    (runner := runner_of(cfg)).train()
    assert 0 < runner.val()['web/acc/mean_average_precision'] <= 1


def test_a_union_is_scored_with_all_classes_competing():
    def by_colour(module, args, scores):  # but it takes yellow for green
        red, green, _ = (seen[-1].float().flatten(2).mean(2) > 100).T
        return 9 * torch.eye(4)[torch.where(green, 1, torch.where(red, 0, 2))]

    cfg, seen = tsn(frames('web', ('yellow', 'red'), [[0], [1]]), multi_class=False), []
    cfg.train_cfg.classes = 'union'
    with pytest.raises(ConfigError, match='cls_head.num_classes is 3') as caught:
        sources_of(cfg)
    runner = runner_of(pasted(cfg, caught.value))
    note = Do(
        with_args=True,
        before_val_iter=lambda _, batch_idx, data_batch: seen.append(
            data_batch['inputs'][0]
        ),
    )
    runner.register_hook(note)
    runner.model.cls_head.register_forward_hook(by_colour)
    metrics = runner.val()
    assert (metrics['acc/top1'], metrics['acc/mean1']) == (1, 1)
    assert (metrics['web/acc/top1'], metrics['web/acc/mean1']) == (0.5, 0.5)
