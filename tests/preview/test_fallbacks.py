"""What the preview does without, and what it says about that."""

import csv
import json
import random
import re
import tempfile
from pathlib import Path

import pytest
from mmengine.logging import MMLogger
from mmengine.registry import MODELS

from mmext_omni import ConfigError, preview_schedule
from tests.support.previews import GROUPS, config, curves_of
from tests.support.toys import Net, by_epoch, by_iter, loader, sgd, validation

MISSING = dict(type='Missing')


@pytest.fixture(scope='module')
def base():
    return curves_of(preview_schedule(config()))


@pytest.mark.parametrize(
    ('settings', 'note'),
    [
        (
            dict(model=MISSING, optim_wrapper=sgd(**GROUPS), default_scope='mmnope'),
            "parameter groups.* Missing needs 'mmnope'",
        ),
        (
            dict(optim_wrapper=sgd(constructor='Layered')),
            'parameter groups.* Layered is not registered',
        ),
        (
            dict(optim_wrapper=dict(optimizer=dict(type='Lars', lr=0.05))),
            'the optimizer Lars',
        ),
        (
            dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.05, odd=1))),
            'the optimizer SGD',
        ),
        (
            dict(train_dataloader=loader(9, sampler=MISSING)),
            "the sampler Missing of source 'main'",
        ),
        (
            dict(train_dataloader=loader(9, batch_sampler=MISSING)),
            'the batch sampler Missing',
        ),
        (dict(custom_imports=dict(imports=['nowhere'])), "the custom import 'nowhere'"),
        (
            dict(custom_hooks=[MISSING, dict(type='EMAHook')]),
            'the hooks Missing, EMAHook',
        ),
        (
            dict(train_cfg=dict(type='OddLoop', max_epochs=4, odd=1)),
            'the train loop OddLoop',
        ),
    ],
)
def test_it_draws_the_base_curve_and_says_what_it_left_out(settings, note, base):
    schedule = preview_schedule(config(**settings))
    assert curves_of(schedule) == base
    assert len(schedule.notes) == 1
    assert re.search(f'^Left out .*{note}', schedule.notes[0])


@pytest.mark.parametrize(
    'optim_wrapper',
    [
        sgd(type='AmpOptimWrapper', dtype='bfloat16', loss_scale='dynamic'),
        sgd(paramwise_cfg=dict(norm_decay_mult=0.0)),
    ],
)
def test_it_needs_neither_gpu_nor_model_for_these(optim_wrapper, base):
    schedule = preview_schedule(config(model=MISSING, optim_wrapper=optim_wrapper))
    assert (curves_of(schedule), schedule.notes) == (base, [])


@MODELS.register_module()
class Downloading(Net):
    def __init__(self, backbone):
        super().__init__()
        assert not backbone.pretrained

    def init_weights(self):
        raise AssertionError('fetched weights')


def test_the_real_model_fetches_no_weights():
    model = dict(type='Downloading', backbone=dict(pretrained='torchvision://resnet50'))
    schedule = preview_schedule(config(model=model, optim_wrapper=sgd(**GROUPS)))
    assert (len(schedule.curves), schedule.notes) == (2, [])


UNBUILDABLE = dict(loader(), dataset=MISSING)
AUX = dict(web=dict(dataset=MISSING))


@pytest.mark.parametrize(
    ('train_cfg', 'main', 'iterations'),
    [
        (dict(by_epoch=False, max_iters=7), UNBUILDABLE, 7),
        (by_iter(7, sources=AUX, mix=dict(type='JointMix')), UNBUILDABLE, 7),
        (by_epoch(2, epoch_length=3), UNBUILDABLE, 6),
        (by_epoch(2), dict(UNBUILDABLE, num_batch_per_epoch=4), 8),
        (by_epoch(2, sources=AUX), loader(), 10),
    ],
)
def test_no_dataset_is_built_unless_the_curve_needs_it(train_cfg, main, iterations):
    cfg = config(
        train_cfg=train_cfg,
        train_dataloader=main,
        param_scheduler=dict(type='PolyLR', by_epoch=False),
    )
    assert len(preview_schedule(cfg)) == iterations


PLATEAU = dict(
    param_scheduler=dict(type='ReduceOnPlateauLR', patience=0), **validation()
)


@pytest.mark.parametrize(
    ('metrics', 'rates', 'note'),
    [
        (None, [0.05, 0.05, 0.005, 0.0005], "Assumed that 'loss' never improves"),
        ([3, 2], [0.05, 0.05, 0.05, 0.005], "no 'loss' for 2 of the 4 validations"),
        ([5, 4, 3, 2, 1], [0.05] * 4, 'The last 1 of the given metrics'),
    ],
)
def test_it_says_what_it_assumed_of_a_plateau(metrics, rates, note):
    schedule = preview_schedule(config(**PLATEAU), metrics=metrics)
    assert curves_of(schedule)[0][::5] == pytest.approx(rates)
    assert note in schedule.summary()


@pytest.mark.parametrize(
    ('settings', 'options', 'message'),
    [
        (
            dict(param_scheduler=dict(type='OddLR'), default_scope='mmnope'),
            {},
            "OddLR needs 'mmnope'",
        ),
        (dict(param_scheduler=dict(type='mmnope.OddLR')), {}, "OddLR needs 'mmnope'"),
        (
            dict(
                param_scheduler=dict(type='OddLR'),
                custom_imports=dict(imports=['absent']),
            ),
            {},
            "OddLR needs 'absent'",
        ),
        (dict(train_dataloader=UNBUILDABLE), {}, '--dataset-size main=ROWS'),
        (
            dict(train_cfg=by_epoch(sources=AUX, mix=dict(type='WeightedMix'))),
            {},
            '--dataset-size web=ROWS',
        ),
        (dict(train_cfg=None), {}, 'it has no train_cfg'),
        (dict(), dict(dataset_size=dict(web=3)), "unknown source 'web'"),
        (dict(), dict(dataset_size=0), 'dataset size .* at least 1'),
        (dict(), dict(hooks=['Nope']), "unknown hook 'Nope'"),
        (PLATEAU, dict(metrics=[dict(error=1)]), "no value of 'loss'"),
    ],
)
def test_errors(settings, options, message):
    with pytest.raises(ConfigError, match=message):
        preview_schedule(config(**settings), **options)


def test_it_leaves_nothing_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, 'tempdir', str(tmp_path))
    logger, state = MMLogger.get_current_instance(), random.getstate()
    preview_schedule(config(optim_wrapper=sgd(**GROUPS)))
    assert [
        path for path in tmp_path.iterdir() if 'torchinductor' not in path.name
    ] == []
    assert (MMLogger.get_current_instance(), random.getstate()) == (logger, state)
    assert capsys.readouterr().out == ''


def test_exports_hold_every_value_at_full_precision(base):
    schedule = preview_schedule(config(optim_wrapper=sgd(**GROUPS)))
    schedule.export('lr.csv')
    schedule.export('lr.json')
    rows = json.loads(Path('lr.json').read_text())
    with open('lr.csv') as file:
        assert [
            {k: float(v) for k, v in row.items()} for row in csv.DictReader(file)
        ] == rows
    assert rows[5] == {
        'iter': 5,
        'epoch': 1,
        'lr': schedule.curves['trunk'][5],
        'lr/heads': base[0][5],
    }
    assert len(rows) == 20
