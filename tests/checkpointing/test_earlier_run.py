"""A restart goes on with the run that was last started, and loses no other."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from mmengine.dist import barrier, get_rank

from mmext_omni import ConfigError
from mmext_omni.cli.train import main
from tests.support.configs import CONFIG
from tests.support.processes import Ranks, on_ranks
from tests.support.toys import (
    Do,
    Rows,
    at_iter,
    by_epoch,
    loader,
    make_runner,
    net,
    train,
    validation,
    weights,
)
from tests.support.work_dirs import run


class KilledError(Exception):
    pass


def die(*_):
    raise KilledError


class DyingRows(Rows):
    __len__ = die


def contents(folder):
    files = (one for one in Path(folder).iterdir() if one.suffix in ('.pth', '.jsonl'))
    return {file.name: file.read_bytes() for file in files}


def set_aside(folder):
    return [contents(one) for one in sorted(Path(folder).glob('before_*'))]


@pytest.mark.parametrize('kind', ['CheckpointHook', 'OmniCheckpointHook'])
@pytest.mark.parametrize('when', ['in training', 'in start-up'])
def test_a_new_run_that_was_killed_before_its_first_save_starts_again(kind, when):
    run('a', 2, kind)
    earlier = contents('a')
    killer = dict(hooks=[at_iter(2, die)])
    if when == 'in start-up':
        killer = dict(main=dict(loader(), dataset=DyingRows(4)))
    with pytest.raises((KilledError, ConfigError)):
        run('a', 2, kind, seed=1, **killer)
    resumed = run('a', 2, kind, seed=1, resume=True)
    assert weights(resumed) == weights(run('whole', 2, seed=1))
    assert set_aside('a') == [earlier]
    assert set(earlier) == set(contents('a')) == set(contents('whole'))


def test_the_earlier_run_goes_on_from_where_it_was_put():
    run('a', 1, saver=dict(out_dir='safe'))
    run('a', 2, saver=dict(out_dir='safe'), seed=1)
    second = contents('safe/a')
    (file,) = Path('safe/a').glob('before_*/epoch_1.pth')
    with pytest.raises(KilledError):
        options = dict(resume=True, load_from=str(file), hooks=[at_iter(6, die)])
        run('a', 3, saver=dict(out_dir='safe'), **options)
    resumed = run('a', 3, saver=dict(out_dir='safe'), resume=True)
    assert weights(resumed) == weights(run('whole', 3))
    assert set_aside('safe/a')[1] == second


def test_a_restart_keeps_to_the_checkpoint_that_a_resume_went_back_to():
    run('a', 3)
    with pytest.raises(KilledError):
        run('a', 3, resume=True, load_from='a/epoch_1.pth', hooks=[at_iter(6, die)])
    assert len(net(run('a', 3, resume=True)).seen) == 10
    assert set_aside('a') == []


def test_a_run_that_starts_from_a_file_of_the_earlier_one_can_be_restarted():
    main([CONFIG, '--work-dir', 'a'])
    earlier = contents('a')
    tune = [CONFIG, '--work-dir', 'a', '--cfg-options', 'load_from=a/epoch_2.pth']
    main([*tune, 'train_cfg.max_epochs=0'])
    main([*tune, '--resume'])
    assert set_aside('a') == [earlier]
    assert contents('a')['epoch_2.pth'] != earlier['epoch_2.pth']


def die_at_rename(number, work_dir):
    renames = itertools.count()

    def audit(event, args):
        is_move = event == 'os.rename' and 'before_' in str(args[1])
        if is_move and next(renames) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    run(work_dir, 2, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize('number', [0, 2, 4])
def test_a_kill_while_the_files_are_moved_refuses_no_restart(number):
    run('a', 2)
    earlier = contents('a')
    killed = Ranks(die_at_rename, number, 'a', world_size=1)
    assert killed.exit_codes() == [-signal.SIGKILL]
    assert weights(run('a', 2, seed=1, resume=True)) == weights(run('b', 2, seed=1))
    assert set_aside('a') == [earlier]


def resume_on_two_disks():
    work_dir = f'disk{get_rank()}/run'
    run(work_dir, 1)
    with pytest.raises(ConfigError, match='from epoch_1.pth, but rank 1 from no check'):
        run(work_dir, 2, resume=True)
    with pytest.raises(ConfigError, match='rank 1 from epoch_1.pth, which it cannot'):
        run(work_dir, 2, resume=True, load_from=f'{work_dir}/epoch_1.pth')

    run(work_dir, 2, resume=True, load_from='disk0/run/epoch_1.pth')
    if get_rank() == 0:
        shutil.copy('disk0/run/epoch_2.pth', 'disk1/run/epoch_1.pth')
    barrier()
    with pytest.raises(ConfigError, match='iteration 3, .* rank 1 from iteration 6'):
        run(work_dir, 2, resume=True, load_from=f'{work_dir}/epoch_1.pth')


@pytest.mark.slow
def test_ranks_start_from_one_checkpoint_or_are_all_refused():
    on_ranks(resume_on_two_disks)


def test_a_test_that_has_looked_at_the_train_loop_moves_nothing():
    run('a', 1)
    runner = make_runner(
        by_epoch(), work_dir='a', load_from='a/epoch_1.pth', **validation()
    )
    assert runner.max_epochs == 2 and runner.val()
    assert set_aside('a') == []


def test_a_resume_from_another_folder_that_is_killed_in_start_up():
    run('a', 3)
    run('b', 1, seed=1)
    with pytest.raises(ConfigError):
        dying = dict(loader(), dataset=DyingRows(4))
        run('a', 3, resume=True, load_from='b/epoch_1.pth', main=dying)
    assert weights(run('a', 3, resume=True)) == weights(run('whole', 3, seed=1))
    assert len(set_aside('a')) == 1


def test_a_best_file_stays_while_a_restart_would_go_on_from_it():
    def rarely_saving(**options):
        saver = dict(
            type='CheckpointHook', interval=9, save_best='count', rule='greater'
        )
        better = Do(
            with_args=True,
            after_val_epoch=lambda r, metrics: metrics.update(count=r.iter),
        )
        hooks = [better, *options.pop('hooks', ())]
        train(by_epoch(3), None, hooks, saver, work_dir='a', **validation(), **options)

    with pytest.raises(KilledError):
        rarely_saving(hooks=[at_iter(6, die)])
    with pytest.raises(KilledError):
        start = dict(resume=True, load_from='a/best_count_epoch_1.pth')
        rarely_saving(hooks=[at_iter(11, die)], **start)
    rarely_saving(resume=True)
    assert Path('a/epoch_3.pth').exists()


def test_own_files_are_known_through_a_tilde_and_a_link(monkeypatch):
    monkeypatch.setenv('HOME', os.getcwd())
    run('a', 2)
    run('a', 2, resume=True, load_from='~/a/epoch_2.pth')
    assert set_aside('a') == [] and run('a', 2, resume=True).iter == 10
    Path('latest.pth').symlink_to('a/epoch_2.pth')
    assert run('a', 1, load_from='latest.pth').iter == 5
