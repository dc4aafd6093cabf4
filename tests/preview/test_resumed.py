"""A preview from a checkpoint is the run so far, and what the real resume then does."""

import json
from pathlib import Path

import numpy as np
import pytest
from mmengine.config import Config

from mmext_omni import ConfigError, preview_schedule
from mmext_omni.cli.vis_lr import main
from tests.support.schedules import BEFORE, CHANGES, PLATEAU, WARM, run
from tests.support.toys import Do, by_epoch, by_iter, loader, validation


def config(loop, **options):
    parts = dict(model=dict(type='Net'), train_dataloader=loader(), train_cfg=loop)
    return Config({**parts, **validation(), **BEFORE, **options})


def assert_as_resumed(path, past, loop, **options):
    runner, rest = run(loop, resume=True, load_from=path, **options)
    metrics = f'{runner.work_dir}/eval_history.jsonl'
    cfg, start = config(loop, **options), min(rest)
    schedule = preview_schedule(cfg, resume=path, metrics=metrics)
    first = [groups[0][0] for groups in {**past, **rest}.values()]
    assert schedule.columns()['lr'].tolist() == first and schedule.resumed_at == start
    for column, parameter in enumerate(['lr', 'momentum']):
        drawn = preview_schedule(cfg, resume=path, metrics=metrics, parameter=parameter)
        real = np.array(list(rest.values()))[:, :-1, column].T  # less the base group
        assert {tuple(c[start:]) for c in drawn.curves.values()} == set(
            map(tuple, real)
        )
    return schedule


@pytest.mark.parametrize('choice', ['checkpoint', 'config'])
@pytest.mark.parametrize('change', CHANGES)
def test_under_either_choice(change, choice):
    first, past = run(by_epoch(3))
    loop = by_epoch(5, resume_schedule=choice)
    path = f'{first.work_dir}/iter_7.pth'
    schedule = assert_as_resumed(path, past, loop, **CHANGES[change])
    assert list(schedule.curves) == ['trunk', 'heads']
    assert f"From iteration 7, the schedule is the {choice}'s." in schedule.notes


@pytest.mark.parametrize(
    ('loop', 'saver', 'name'),
    [
        (by_epoch(4), dict(by_epoch=True), 'epoch_2.pth'),
        (by_epoch(4), dict(priority='HIGH'), 'iter_10.pth'),
        (by_iter(12, val_interval=2), {}, 'iter_4.pth'),
        (dict(by_epoch=True, max_epochs=4), dict(by_epoch=True), 'epoch_2.pth'),
        (by_epoch(4), dict(by_epoch=True, save_best='count', rule='less'), 'best*'),
    ],
)
def test_from_any_kind_of_checkpoint(loop, saver, name):
    options = dict(param_scheduler=[WARM, PLATEAU])
    first, past = run(loop, saver, **options)
    (path,) = Path(first.work_dir).glob(name)
    assert_as_resumed(
        str(path), past, loop if 'type' in loop else by_epoch(4), **options
    )


def test_without_metrics_nothing_beats_the_checkpoints_best():
    stay = Do(
        with_args=True, after_val_epoch=lambda _, metrics: metrics.update(error=0.5)
    )
    options = dict(param_scheduler=dict(PLATEAU, rule='greater', threshold=0))
    first, values = run(by_epoch(5), hooks=[stay], **options)
    path = f'{first.work_dir}/iter_12.pth'
    rates = preview_schedule(config(by_epoch(5), **options), resume=path).columns()[
        'lr'
    ]
    assert rates.tolist() == [groups[0][0] for groups in values.values()]


def test_the_command_leaves_what_is_not_known_empty(capsys):
    path = f'{run(by_epoch(2))[0].work_dir}/iter_10.pth'
    config(by_epoch(3)).dump('mine.py')
    flags = '--resume', path, '--resume-schedule', 'config', '--export', 'lr.json'
    main(['mine.py', *flags, '--not-show'])
    rows = json.loads(Path('lr.json').read_text())
    assert [row['lr/heads'] is None for row in rows] == [True] * 10 + [False] * 5
    assert 'nan' not in capsys.readouterr().out and Path('mine_lr.png').exists()


@pytest.mark.parametrize(
    ('loop', 'options', 'message'),
    [
        (by_epoch(2), {}, 'nothing of the 10 is left. Raise max_epochs'),
        (by_epoch(3), dict(dataset_size=40), 'an epoch had 5.*--dataset-size'),
        (dict(by_epoch=True, max_epochs=3), {}, 'only an Omni train loop'),
    ],
)
def test_what_cannot_resume_is_refused(loop, options, message):
    path = f'{run(by_epoch(2))[0].work_dir}/iter_10.pth'
    with pytest.raises(ConfigError, match=message):
        preview_schedule(config(loop), resume=path, **options)
