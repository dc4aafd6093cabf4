"""Real runs, read back from their work dirs."""

import csv
import itertools
import json
import time
from contextlib import suppress
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from mmext_omni import ConfigError, eval_history
from mmext_omni.report import jobs
from mmext_omni.report.run import read_run
from mmext_omni.report.scores import format_scores
from tests.support.toys import (
    Do,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    source,
    validation,
)

WEB = dict(web=source(6, 'web'))
STOCK_EPOCHS, STOCK_ITERS = (
    dict(by_epoch=True, max_epochs=4),
    dict(by_epoch=False, max_iters=20, val_interval=5),
)


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def a_second_for_each_job(monkeypatch):
    """mmengine names a job's folder by the second in which it starts."""
    clock, localtime = iter(range(1_700_000_000, 2**31, 60)), time.localtime
    setup_env = Runner.setup_env

    def with_own_second(runner, env_cfg):
        setup_env(runner, env_cfg)
        runner._timestamp = time.strftime('%Y%m%d_%H%M%S', localtime(next(clock)))

    monkeypatch.setattr(Runner, 'setup_env', with_own_second)


def config(loop, work_dir, interval=1, lr=0.05, logger=(), **options):
    by_epoch = 'max_epochs' in loop
    saver = dict(
        type='CheckpointHook', by_epoch=by_epoch, interval=1 if by_epoch else 5
    )
    settings = dict(
        model=dict(type='Net'),
        train_cfg=loop,
        train_dataloader=loader(),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=lr)),
        param_scheduler=dict(type='ExponentialLR', gamma=0.9, by_epoch=False),
        default_hooks=dict(
            checkpoint=saver, logger=dict(logger, type='LoggerHook', interval=interval)
        ),
        log_processor=dict(by_epoch=by_epoch, window_size=1),
        randomness=dict(seed=0),
        work_dir=work_dir,
    )
    return Config({**settings, **validation(), **options})


def job(loop, work_dir='run', killed_at=None, start=None, hooks=(), **options):
    def kill(runner):
        raise Killed

    if start is not None:
        options.update(resume=True, load_from=f'{work_dir}/{start}.pth')
    runner = Runner.from_cfg(config(loop, work_dir, **options))
    for hook in (at_iter(killed_at, kill, 'before_train_iter'), *hooks):
        runner.register_hook(hook)
    with suppress(Killed):
        runner.train()
    return runner


@pytest.fixture(autouse=True, params=['history', 'log'])
def record(request, monkeypatch):
    """An earlier release left only the log."""
    if request.param == 'log':
        monkeypatch.setattr(jobs.TrainHistory, 'find', lambda folder: None)
    return request.param


only_the_log = pytest.mark.parametrize('record', ['log'], indirect=True)


def read(work_dir='run'):
    return read_run(Path(work_dir).absolute(), 'run')


def curves(run):
    return run.losses, run.samples, run.scores, run.rates


def note_losses(losses):
    def note(runner, outputs, **_):
        for key, value in outputs.items():
            losses.setdefault(key, {})[runner.iter + 1] = value.item()

    return Do(with_args=True, after_train_iter=note)


@pytest.mark.parametrize(
    ('record', 'flat', 'levels'),
    [
        ('history', False, False),
        *itertools.product(['log'], [False, True], [False, True]),
    ],
    indirect=['record'],
)
@pytest.mark.parametrize(
    ('mix', 'keys'),
    [
        (dict(type='RatioMix', ratio=[3, 1]), {'main': 'loss', 'a.lr': 'loss/a.lr'}),
        (dict(type='WeightedMix'), {'main': 'loss/main', 'a.lr': 'loss/a.lr'}),
        (dict(type='WeightedMix', weights=[0, 1]), {'a.lr': 'loss/a.lr'}),
        (
            dict(type='JointMix', combine='sum'),
            {'main': 'loss/main', 'a.lr': 'loss/a.lr'},
        ),
        (dict(type='JointMix'), {'(all sources)': 'loss'}),
    ],
)
def test_each_loss_is_its_sources_and_only_where_it_was_drawn(mix, keys, flat, levels):
    losses, sources = {}, {'a.lr': source(6, 'web')}
    runner = job(
        by_iter(12, val_interval=6, sources=sources, mix=mix, flat_log_keys=flat),
        hooks=[note_losses(losses)],
        log_processor=dict(by_epoch=False, window_size=1, log_with_hierarchy=levels),
    )
    run = read()
    assert run.losses == {name: losses[key] for name, key in keys.items()}
    assert list(run.rates) == ['lr'] and run.rates['lr'][2] == 0.05 * 0.9
    errors = {one['iter']: one['metrics']['error'] for one in eval_history(runner)}
    assert run.scores['error'] == errors and list(errors) == [6, 12]


def test_a_key_that_an_earlier_mix_left_in_the_log_is_not_a_loss():
    job(by_iter(10, sources=WEB, mix=dict(type='WeightedMix')))
    longer = by_iter(15, sources=WEB, resume_schedule='config')
    job(longer, start='iter_10', hooks=[note_losses(losses := {})])
    assert {k: v for k, v in read().losses['main'].items() if k > 10} == losses['loss']


@pytest.mark.parametrize('log_level', ['INFO', 'ERROR'])
def test_many_resumes_read_as_the_unbroken_run(log_level):
    loop = by_iter(20, val_interval=4, sources=WEB, mix=dict(type='WeightedMix'))
    job(loop, 'whole')
    for start, killed_at in [
        (None, 8),
        ('iter_5', 7),
        ('iter_5', 18),
        ('iter_10', None),
    ]:
        job(loop, start=start, killed_at=killed_at, log_level=log_level)
    Runner.from_cfg(config(loop, 'run', load_from='run/iter_5.pth')).val()
    assert curves(read()) == curves(read('whole'))
    assert read().resumed_at == [5, 10] and not read().notes


@pytest.mark.parametrize('interval', [1, 4])
def test_what_was_rewound_is_gone_even_before_it_is_redone(interval, record):
    loop = by_iter(20, val_interval=2)
    job(loop, killed_at=18, interval=interval)
    job(loop, start='iter_5', killed_at=7, interval=interval)
    run = read()
    assert max(run.losses['main']) == (4 if (interval, record) == (4, 'log') else 7)
    assert list(run.scores['error']) == [2, 4, 6]


def test_a_branch_that_was_given_up_is_left_out():
    loop = by_iter(20, resume_schedule='config')
    job(loop, 'whole')
    job(loop, killed_at=17)
    job(loop, start='iter_5', killed_at=9, lr=1e-9)
    fresh = job(loop, killed_at=3, lr=1e-9)
    job(loop, start=f'before_{fresh.timestamp}/iter_15')
    assert curves(read()) == curves(read('whole'))


def test_a_branch_that_ended_just_short_of_the_checkpoint_is_left_out():
    loop = by_iter(20, resume_schedule='config')
    job(loop, 'whole', interval=2)
    job(loop, killed_at=17, interval=2)
    job(loop, start='iter_10', killed_at=14, lr=1e-9, interval=2)
    job(loop, start='iter_15', interval=2)
    assert curves(read()) == curves(read('whole'))


@only_the_log
def test_stock_validations_between_two_training_lines_are_all_kept():
    errors = []
    note = Do(
        with_args=True,
        after_val_epoch=lambda _, metrics: errors.append(metrics['error']),
    )
    job(dict(STOCK_ITERS, val_interval=2), interval=10, hooks=[note])
    assert list(read().scores['error'].values()) == errors and len(errors) == 10


def test_an_earlier_run_in_the_work_dir_is_read_by_its_log_folder():
    first = job(by_iter(10, val_interval=5), logger=dict(log_metric_by_epoch=False))
    expected = read()
    job(by_iter(4), lr=0.01)
    assert read().iterations == 4 and first.timestamp in read().notes[0]
    assert curves(read(first.log_dir)) == curves(expected)


@pytest.mark.parametrize(
    ('loop', 'options', 'start'),
    [
        (STOCK_EPOCHS, dict(interval=2), 'epoch_2'),
        (
            STOCK_ITERS,
            dict(interval=2, logger=dict(log_metric_by_epoch=False)),
            'iter_10',
        ),
        (STOCK_ITERS, dict(interval=5), 'iter_10'),
    ],
)
def test_a_stock_run_with_a_resume(loop, options, start):
    job(by_iter(3), lr=0)  # which leaves a history that is not this run's
    errors = {}
    note = Do(
        with_args=True,
        after_val_epoch=lambda runner, metrics: errors.update(
            {runner.iter: metrics['error']}
        ),
    )
    job(loop, killed_at=17, hooks=[note], **options)
    job(loop, start=start, hooks=[note], **options)
    run = read()
    assert run.scores['error'] == errors and list(errors) == [5, 10, 15, 20]
    assert list(run.scores) == ['error', 'count'] and list(run.losses) == ['main']
    assert run.epochs == ({5: 1, 10: 2, 15: 3, 20: 4} if loop['by_epoch'] else {})
    is_guess = 'does not give the iteration' in ' '.join(run.notes)
    assert is_guess is (options['interval'] == 5)


def test_a_stock_run_that_went_on_under_an_omni_loop():
    job(dict(STOCK_EPOCHS, max_epochs=2))
    job(by_epoch(4, sources=WEB, resume_schedule='config'), start='epoch_2')
    assert list(read().scores['error']) == [5, 10, 15, 20]


@only_the_log
def test_a_stock_loops_validation_loss_is_called_a_running_mean():
    rename = Do(
        'HIGHEST',
        with_args=True,
        after_val_epoch=lambda _, metrics: metrics.update(loss=1.0),
    )
    job(STOCK_EPOCHS, hooks=[rename])
    assert 'loss (running mean)' in read().scores and 'loss' not in read().scores


@only_the_log
def test_the_shares_and_the_export():
    points = [(0, [1, 0]), (4, [1, 3])]
    mix = dict(type='WeightedMix', order='even', schedule=dict(points=points))
    sources = {'=1+1, "web"': source(6, 'web')}
    job(by_iter(12, val_interval=6, sources=sources, mix=mix), interval=4)
    read().export(Path('run.csv'))
    with open('run.csv', encoding='utf-8') as file:
        rows = list(csv.DictReader(file))
    assert [row['iter'] for row in rows] == ['4', '6', '8', '12']
    assert [row['share/=1+1, "web"'] for row in rows] == ['0.0', '', '0.75', '0.75']
    assert [bool(row['score/error']) for row in rows] == [False, True, False, True]
    edges, shares = read().shares(most=2)
    assert (edges, shares['main'].tolist()) == ([0, 4, 12], [1, 0.25])


@only_the_log
def test_best_and_last():
    values = iter([(1, 3.0, 5), (7, float('nan'), 2), (4, 0.5, 3), (2, 2.0, 4)])

    def report(runner, metrics):
        metrics.update(zip(['glossy/coco/bbox_mAP', 'web/loss', 'odd'], next(values)))

    job(by_epoch(4), hooks=[Do('HIGHEST', with_args=True, after_val_epoch=report)])
    lines = [' '.join(line.split()) for line in format_scores(read()).splitlines()]
    assert lines[-4:] == [
        'glossy/coco/bbox_mAP highest 7 10 (epoch 2) 2 20 (epoch 4)',
        'web/loss lowest 0.5 15 (epoch 3) 2 20 (epoch 4)',
        'odd highest 5 5 (epoch 1) 4 20 (epoch 4)',
        'odd lowest 2 10 (epoch 2) 4 20 (epoch 4)',
    ]


def test_lines_that_a_kill_has_cut_are_left_out():
    runner = job(by_iter(10, val_interval=5))
    expected = curves(read())
    log = Path(runner.log_dir, 'vis_data', f'{runner.timestamp}.json')
    own = Path(runner.log_dir, 'train_history.jsonl')
    for path in (log, own, Path('run/eval_history.jsonl')):
        text = path.read_text().replace('\n', '\r\n\r\n')
        path.write_bytes(f'\ufeff{text}{{"lr": 0.\0\0'.encode())
    assert curves(read()) == expected
    assert [note[:24] for note in read().notes] == ['Left out 1 broken line(s'] * 2


@only_the_log
def test_a_work_dir_of_the_first_release():
    run = read(Path(__file__).parents[1] / 'fixtures/work_dir_1')
    history = Path(__file__).parents[1] / 'fixtures/work_dir_1/eval_history.jsonl'
    records = list(map(json.loads, history.read_text().splitlines()))
    assert run.scores['accuracy'] == {
        r['iter']: r['metrics']['accuracy'] for r in records
    }
    assert run.resumed_at == [20] and list(run.losses) == ['main', 'mnist']
    assert list(run.rates['lr']) == [1, 10, 20, 30, 40]
    assert run.samples['main'][40] == 800


@only_the_log
def test_what_is_no_run():
    with pytest.raises(ConfigError, match='run is no folder'):
        read()
    Runner.from_cfg(config(by_iter(), 'run'))
    with pytest.raises(ConfigError, match='has no log of a training'):
        read()
    job(by_iter(), killed_at=3, interval=50)
    with pytest.raises(ConfigError, match='has logged no values.*LocalVisBackend'):
        read()
