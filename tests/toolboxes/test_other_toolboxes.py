"""mmaction2, mmyolo and mmocr, on their own configs."""

from functools import partial

import albumentations
import imgaug.augmenters
import numpy as np
import pytest
import torch
from mmengine.config import Config
from torch.utils.data import IterableDataset

from mmext_omni import CheckpointError, eval_history, preview_schedule
from mmext_omni.cli import export
from tests.support.toolboxes import data, others
from tests.support.toolboxes.configs import narrowed
from tests.support.toolboxes.running import runner_of, weights_at
from tests.support.toys import Do, by_iter, log_of, logged, rows, sample, train

#: Each config, and a score of it.
MODELS = dict(
    omnisource=(others.omnisource, 'acc/top2'),
    tsn=(others.tsn, 'acc/top2'),
    yolov5=(partial(others.yolo, 'yolov5'), 'coco/bbox_mAP'),
    yolov8=(partial(others.yolo, 'yolov8'), 'coco/bbox_mAP'),
    yolox=(partial(others.yolo, 'yolox'), 'coco/bbox_mAP'),
    dbnet=(others.dbnet, 'icdar/hmean'),
    crnn=(others.crnn, 'Toy/recog/char_precision'),
)
IN_CI = 'omnisource', 'yolox', 'dbnet'


def trained(cfg, checkpoint=None, *hooks):
    cfg = Config(cfg.to_dict())
    if checkpoint:
        cfg.update(resume=True, load_from=f'whole/iter_{checkpoint}.pth')
        cfg.default_hooks.checkpoint = None
    runner = runner_of(cfg, 'resumed' if checkpoint else 'whole')
    for hook in hooks:
        runner.register_hook(hook)
    runner.train()
    return runner


def assert_same_end(resumed, whole):
    ends = (runner.model.state_dict() for runner in (resumed, whole))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert eval_history(resumed)[-1] == eval_history(whole)[-1]
    assert logged(resumed, 'lr') == logged(whole, 'lr')


@pytest.mark.parametrize(
    'name',
    [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in MODELS],
)
def test_a_second_source_trains_is_scored_resumes_previews_and_exports(name):
    make, key = MODELS[name]
    whole = trained(cfg := make())
    scores = eval_history(whole)[-1]['metrics']
    assert scores[key] > 0 and scores[f'web/{key}'] > 0
    assert logged(whole, 'samples/web')[-1] >= 12
    assert all(one.isfinite().all() for one in weights_at('whole/iter_6.pth').values())
    assert_same_end(trained(cfg, 3), whole)

    cfg.dump('config.py')
    curve, *_ = preview_schedule('config.py').curves.values()
    assert curve.tolist() == pytest.approx(logged(whole, 'lr'))

    export.main(['config.py', 'whole/iter_6.pth', '--out', 'plain'])
    plain = Config.fromfile('plain/config.py')
    assert 'Omni' not in str(plain.test_cfg) and 'custom_imports' not in plain
    plain.load_from = 'plain/model.pth'
    assert runner_of(plain, 'tested').test()[key] == scores[key]


def test_our_keys_survive_yoloxs_switch_and_each_resume_is_exact():
    cfg, seen = others.yolo('yolox'), []
    cfg.train_dataloader.update(loss_weight=0.5, max_bad_samples=3, absent='all')

    def note(runner):
        main = runner.train_loop.loader.plan.main
        steps = [type(step).__name__ for step in main.dataset.pipeline.transforms]
        uses_l1 = runner.model.bbox_head.use_bbox_aux
        seen.append(
            ('Mosaic' in steps, uses_l1, main.loss_weight, main.max_bad_samples)
        )

    whole = trained(cfg, None, Do(after_train_epoch=note))
    assert seen == [(True, False, 0.5, 3), *[(False, True, 0.5, 3)] * 2]
    stored = torch.load('whole/iter_6.pth')['meta']['cfg']
    assert Config.fromstring(stored, '.py').train_dataloader.max_bad_samples == 3
    for checkpoint in (2, 4, 5):  # the test above has 3, in the epoch of the switch
        assert_same_end(trained(cfg, checkpoint), whole)


@pytest.mark.parametrize('choice', [None, 'config'])
def test_yolov5s_rates_after_a_resume(choice):
    whole = trained(cfg := others.yolo('yolov5'))
    cfg.train_cfg.resume_schedule = choice
    for checkpoint in (4, 5):
        assert_same_end(trained(cfg, checkpoint), whole)
    cfg.default_hooks.param_scheduler.lr_factor = 0.5
    if choice is None:
        with pytest.raises(CheckpointError, match='lr_factor went from 0.01 to 0.5'):
            trained(cfg, 5)
    else:  # the rate of the second of three epochs, on the new line
        assert logged(trained(cfg, 5), 'lr')[-1] == pytest.approx(0.01 * (1 - 0.5 / 3))


@pytest.mark.parametrize('name', ['yolov5', 'yolov7'])
def test_the_preview_has_the_groups_of_yolos_constructors(name):
    others.yolo(name).dump('config.py')
    curves = preview_schedule('config.py').curves.values()
    assert max(map(max, curves)) == pytest.approx(0.1)  # where the biases start
    # Each rank's batch_size_per_gpu is 16, and the decay is for 64 images.
    decays = preview_schedule('config.py', parameter='wd', ngpus=8).curves.values()
    assert max(map(max, decays)) == pytest.approx(2 * 0.0005)


def test_an_exact_resume_with_mosaic_warns_of_nothing():
    cfg = others.yolo('yolov5')
    cfg.train_cfg.classes = data.WEB
    whole, resumed = trained(cfg), trained(cfg, 1)
    assert_same_end(resumed, whole)
    assert 'not exact' not in log_of(resumed)
    assert 'metainfo from the resumed checkpoint' not in log_of(resumed)


@pytest.mark.parametrize('is_in_a_branch', [False, True])
def test_albumentations_draws_the_same_after_a_resume(is_in_a_branch):
    cfg = narrowed('resnet')
    noise = [dict(type='GaussNoise', p=0.7), dict(type='HorizontalFlip')]
    step = dict(type='mmpretrain.Albu', transforms=noise)
    if is_in_a_branch:
        step = dict(
            type='mmocr.ConditionApply', condition='True', true_transforms=[step]
        )
    cfg.train_dataloader.dataset.pipeline.insert(1, step)
    cfg.custom_hooks = []
    whole = trained(cfg)
    assert_same_end(trained(cfg, 5), whole)


class Augmented(IterableDataset):
    """Each row is the brightness that a library has drawn."""

    presharded = True

    def __init__(self, library):
        self.augment = imgaug.augmenters.Add((0, 255))
        if library == 'albumentations':
            self.augment = albumentations.Compose([albumentations.GaussNoise(p=1)])

    def __iter__(self):
        for _ in range(8):
            drawn = self.augment(image=np.zeros((8, 8, 1), 'uint8'))
            image = drawn['image'] if isinstance(drawn, dict) else drawn
            yield sample('web', int(image.sum()), False)


@pytest.mark.parametrize('library', ['imgaug', 'albumentations'])
@pytest.mark.parametrize('workers', [0, 2])
def test_a_streams_augmentation_repeats_and_differs_between_workers(library, workers):
    def run():
        web = dict(dataset=Augmented(library), batch_size=4, num_workers=workers)
        return rows(train(by_iter(2, sources=dict(web=web))), 'web')

    drawn = run()
    assert drawn == run() and drawn[:4] != drawn[4:]
