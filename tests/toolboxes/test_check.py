"""omni-check on the toolboxes' own configs, and the class scores of their metrics."""

import filecmp
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from mmext_omni import eval_history
from mmext_omni.check import pictures
from mmext_omni.cli import report
from mmext_omni.cli import test as test_command
from tests.support.checking import Checked
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import edit_json
from tests.support.toolboxes.configs import narrowed
from tests.support.toolboxes.partial import (
    CONCAT,
    boxes,
    detection,
    masks,
    segmentation,
)
from tests.support.toolboxes.running import runner_of
from tests.support.toolboxes.tasks import three_tasks
from tests.support.toys import Do, log_of


def scored_on(cfg, dataset, **evaluator):
    sampler = dict(type='DefaultSampler', shuffle=False)
    cfg.val_dataloader = dict(dataset=dataset, sampler=sampler)
    cfg.val_cfg, cfg.val_evaluator = dict(type='OmniValLoop'), evaluator
    cfg.custom_imports = dict(imports=['mmext_omni'])
    return cfg


@pytest.mark.parametrize(
    'name',
    [
        'resnet',
        'rtmpose',
        *(
            pytest.param(n, marks=pytest.mark.slow)
            for n in ('rtmdet', 'yolox', 'soft_teacher', 'deeplabv3', 'tasks', 'yolov5')
        ),
    ],
)
def test_each_source_and_set_is_drawn_and_tried(name):
    special = dict(tasks=three_tasks, yolov5=lambda: detection('yolov5'))
    checked = Checked(special[name]() if name in special else narrowed(name))
    assert (checked.status, checked.problems) == (0, [])
    assert 'cannot be drawn' not in checked.html
    assert all(pixels is not None for _, pixels in checked.figures('source'))
    assert all(float(row[0]) > 0 for row in checked.table('source', 'loss').values())


def test_boxes_are_drawn_where_the_flipped_objects_are(monkeypatch):
    cfg, drawn = detection('retinanet'), []
    cfg.train_dataloader.dataset.pipeline.insert(3, dict(type='RandomFlip', prob=1.0))
    cfg.train_cfg.sources.web.labels = dict(blue='sky')
    draw = pictures.Painter.draw
    monkeypatch.setattr(
        pictures.Painter, 'draw', lambda *a, **k: drawn.append(a[1:]) or draw(*a, **k)
    )
    checked = Checked(cfg)
    for image, sample in drawn[:4]:
        for box, label in zip(
            sample.gt_instances.bboxes.int(), sample.gt_instances.labels
        ):
            inside = image[box[1] + 4 : box[3] - 4, box[0] + 4 : box[2] - 4].mean(
                (0, 1)
            )
            assert inside.argmax() == label and inside.max() > 200
    (caption, pixels), *_ = checked.figures("source 'web'")
    assert caption == ['web/0.jpg', 'row 0: sky (2)']
    assert np.abs(pixels - drawn[4][0].astype(int)).max() > 100


def test_the_classes_and_what_looks_wrong_in_them():
    cfg = detection('retinanet')
    cfg.train_cfg.sources.web.dataset = boxes(
        'web', ('Greens', '<b>$a_$', 'x', 'y', 'z', 'unused')
    )
    cfg.model.bbox_head.num_classes = 8
    cfg.train_dataloader.absent = ['x']
    scored_on(cfg, boxes('held', ('red', 'x')), type='CocoMetric')
    checked = Checked(cfg)
    table = checked.table('class')
    assert table['red'] == ['4', 'unknown', '4'] and table['x'] == ['absent', '2', '4']
    assert table['<b>$a_$'] == ['unknown', '2', '-'] and table['unused'][1] == '0'
    text = '\n'.join(checked.warnings)
    assert "source 'web' lists 'unused', but has none" in text
    assert "labels={'unused': None}" in text and "Nothing trains 'unused'." in text
    assert "Nothing scores 'green', 'Greens'" in text and "'green' and 'Greens'" in text
    assert 'cannot be drawn' not in checked.html


def test_pixels_are_counted_in_the_models_classes():
    table = Checked(segmentation('deeplabv3')).table('class')
    half = f'{4 * data.SIDE**2 // 2:,}'
    assert table == dict(
        red=[half, f'in background: {half}'],
        green=[half, f'in background: {half}'],
        blue=['unknown', half],
    )


def test_each_sources_mistake_in_its_classes_is_listed():
    cfg = detection('retinanet')
    cfg.train_cfg.classes = None
    cfg.train_cfg.sources.more = dict(dataset=boxes('more', ('red', 'gren')))
    cfg.train_cfg.sources.lost = dict(
        like='main', dataset=dict(data_prefix=dict(img='no'))
    )
    scored_on(cfg, boxes('held', ('pink',)), type='CocoMetric')
    problems = Checked(cfg).problems
    words = "'blue'", "'gren'", 'num_classes is 3', 'no/', "'pink'"
    assert [sum(word in one for one in problems) for word in words] == [1] * 5
    assert len(problems) == 5


def test_shared_images_by_path_by_content_and_by_look():
    cfg = scored_on(detection('retinanet'), boxes('held', ('red',)), type='CocoMetric')
    rng = np.random.default_rng(0)
    for path in Path().glob('*/?.jpg'):
        blocks = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype='uint8'))
        blocks.resize((96, 96), Image.BICUBIC).save(path)
    assert not any('also in' in one for one in Checked(cfg, '--near-copies').warnings)

    edit_json('held.json', lambda f: f['images'][0].update(file_name='../main/1.jpg'))
    shutil.copy('main/2.jpg', 'held/1.jpg')
    Image.open('main/3.jpg').resize((60, 60)).save('held/2.jpg', quality=30)
    exact = {
        'held/../main/1.jpg': ['main/1.jpg', 'the same file'],
        'held/1.jpg': ['main/2.jpg', 'the same content'],
    }
    checked = Checked(cfg)
    assert checked.table('the main validation set') == exact
    assert [p is not None for _, p in checked.figures('Side by side')] == [True] * 4
    near = Checked(cfg, '--near-copies').table('the main validation set')
    assert near == {**exact, 'held/2.jpg': ['main/3.jpg', 'a near copy']}


@pytest.mark.parametrize(('indices', 'warns'), [([1, 2], True), ([2, 3], False)])
def test_training_warns_of_a_set_that_reads_a_sources_file(indices, warns):
    cfg = detection('retinanet', iterations=1, val_begin=9)
    cfg.train_dataloader.dataset.indices = [0, 1]
    scored_on(
        cfg, dict(cfg.train_dataloader.dataset, indices=indices), type='CocoMetric'
    )
    (runner := runner_of(cfg)).train()
    assert ("main.json, as source 'main' does" in log_of(runner)) == warns


def test_full_lists_every_broken_file():
    cfg = detection('retinanet')
    cfg.train_cfg.sources.web.max_bad_samples = 1
    Path('web/3.jpg').write_text('no image')
    Path('web/2.jpg').unlink()
    checked = Checked(cfg, '--full', '--samples', 2)
    files = {row: file for row, (file, _) in checked.table('row', 'file').items()}
    assert files == {'2': 'web/2.jpg', '3': 'web/3.jpg'} and checked.status == 1


def inputs_of(cfg):
    """Trains, and returns what the backbone got in each step of each iteration."""
    runner, seen = runner_of(cfg), {}

    def keep(module, args):
        if module.training:
            seen.setdefault(runner.iter + 1, []).append(args[0].clone())

    runner.model.backbone.register_forward_pre_hook(keep)
    runner.train()
    return seen


@pytest.mark.parametrize(
    'name', ['mixup', 'switch', pytest.param('mixed', marks=pytest.mark.slow)]
)
def test_a_replay_draws_what_the_backbone_got(name, monkeypatch):
    if name == 'mixup':
        cfg = narrowed('resnet')
        cfg.model.train_cfg = dict(augments=[dict(type='Mixup', alpha=8.0)])
    elif name == 'switch':  # to a pipeline without a cache, in the second epoch
        cfg = narrowed('rtmdet')
    else:
        cfg = detection('retinanet', iterations=8, mix=CONCAT)
    seen, drawn, as_image = inputs_of(cfg), [], pictures._as_image
    monkeypatch.setattr(
        pictures, '_as_image', lambda *a: drawn.append(a[0]) or as_image(*a)
    )
    checked = Checked(cfg, '--work-dir', 'run', '--iter', 7)
    assert not checked.warnings
    torch.testing.assert_close(drawn, list(torch.cat(seen[7])), rtol=0, atol=0)
    if name == 'switch':
        early = Checked(cfg, '--work-dir', 'run', '--iter', 2)
        assert 'CachedMosaic mixes in samples' in early.warnings[0]


def test_each_sets_iou_by_class_reaches_the_history_and_the_report(capsys):
    cfg = segmentation('deeplabv3')
    scored_on(cfg, masks('held', dict(red='red', green='green')), type='IoUMetric')
    roads = dict(dataloader=dict(dataset=masks('roads', dict(blue='blue', red='red'))))
    cfg.val_cfg.sources = dict(roads=roads)
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', by_epoch=False)
    cfg.dump('seg.py')

    def see_red(runner):
        runner.model.inference = lambda x, _: x * 0 + torch.eye(3)[0, :, None, None]

    (runner := runner_of(cfg)).register_hook(Do(before_val=see_red))
    runner.train()
    classes = eval_history(runner)[-1]['classes']
    assert classes['IoU'] == dict(red=50, green=0)
    assert classes['roads/IoU'] == dict(red=50, blue=0)
    assert "Scoring evaluation set 'roads'." in log_of(runner)
    capsys.readouterr()
    report.main(['run', '--not-show', '--export', 'all.csv'])
    assert (
        'roads/IoU by class at 2, lowest first: blue 0, red 50'
        in capsys.readouterr().out
    )
    assert 'score/roads/IoU/red' in Path('all.csv').read_text()
    report.main(['run', '--not-show', '--metrics', 'IoU/red'])
    assert 'roads/IoU/red ' in capsys.readouterr().out

    test_command.main(['seg.py', 'run/iter_2.pth', '--val', '--work-dir', 'tested'])
    capsys.readouterr()
    report.main(['tested', '--not-show'])
    printed = capsys.readouterr().out
    assert 'test/roads/mIoU' in printed and 'test/roads/IoU by class at 2' in printed


def test_saved_predictions_stay_and_a_stock_loop_has_class_scores_too():
    cfg = segmentation('deeplabv3')
    scored_on(cfg, cfg.train_dataloader.dataset, type='IoUMetric', output_dir='saved')
    del cfg.train_cfg.sources, cfg.train_cfg.classes
    cfg.val_cfg = dict(type='ValLoop')
    cfg.model.decode_head.num_classes = cfg.model.auxiliary_head.num_classes = 2
    (runner := runner_of(cfg)).train()
    assert type(runner.val_loop).__name__ == 'ValLoop'
    names = cfg.train_dataloader.dataset.metainfo.classes
    assert set(eval_history(runner)[-1]['classes']['IoU']) == set(names)
    for path in (saved := list(Path('saved').iterdir())):
        path.write_text('kept')
    cfg.val_cfg.update(type='OmniValLoop', sources=dict(more=dict(like='main')))
    assert Checked(cfg).status == 0
    assert [path.read_text() for path in Path('saved').iterdir()] == ['kept'] * len(
        saved
    )


def test_a_mixed_image_has_both_of_its_labels():
    cfg = narrowed('resnet')
    cfg.model.train_cfg = dict(augments=[dict(type='Mixup', alpha=50.0)])
    captions = [caption[-1] for caption, _ in Checked(cfg).figures("source 'main'")]
    mixed = [re.findall(r'(red|green|blue) (\d+)%', caption) for caption in captions]
    assert {sum(int(n) for _, n in shares) for shares in mixed if shares} == {100}


def test_files_of_one_size_are_each_read_once(monkeypatch):
    cfg = scored_on(detection('retinanet'), boxes('held', ('red',)), type='CocoMetric')
    for number, path in enumerate(sorted(Path().glob('*/?.jpg'))):
        Image.fromarray(data.noise(number).astype('uint8')).save(path, 'bmp')
    shutil.copy('web/2.jpg', 'held/1.jpg')
    compared, compare = [], filecmp.cmp
    monkeypatch.setattr(filecmp, 'cmp', lambda *a: compared.append(a) or compare(*a))
    (warning,) = (one for one in Checked(cfg).warnings if 'too good' in one)
    assert "1 image(s) of the main validation set are also in source 'web'" in warning
    assert len(compared) == 1
