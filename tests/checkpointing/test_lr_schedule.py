"""After a resume, the learning rate is one run's or the other's, and never a blend."""

import pytest
import torch

from mmext_omni import CheckpointError, ConfigError
from mmext_omni.cli.train import main
from tests.support.configs import CONFIG, config_with
from tests.support.resuming import assert_resumes_exactly
from tests.support.schedules import CHANGES, COSINE, GROUPS, PLATEAU, STEPS, WARM, run
from tests.support.toys import Do, by_epoch, by_iter, log_of, sgd, weights


def resumed(first, iteration, loop, **options):
    path = f'{first.work_dir}/iter_{iteration}.pth'
    return run(loop, resume=True, load_from=path, **options)


def from_on(iteration, values):
    return {key: value for key, value in values.items() if key >= iteration}


@pytest.mark.parametrize('change', CHANGES)
def test_a_change_is_refused_until_one_is_chosen_and_a_restart_keeps_to_that(change):
    whole, expected = run(by_epoch(4))
    with pytest.raises(CheckpointError, match='went from.*Say whose schedule'):
        resumed(whole, 2, by_epoch(4), **CHANGES[change])
    chosen = by_epoch(4, resume_schedule='checkpoint')
    once, values = resumed(whole, 2, chosen, **CHANGES[change])
    assert values == from_on(2, expected)
    twice, values = resumed(once, 7, by_epoch(4), **CHANGES[change])
    assert values == from_on(7, expected) and weights(twice) == weights(whole)
    named = (
        'lr went from 0.005' if change in ('lr', 'scaled') else 'param_scheduler went'
    )
    assert named in log_of(twice) and "resume_schedule='config'" in log_of(twice)
    assert ('with auto_scale_lr' in log_of(twice)) == (change == 'scaled')


def test_a_checkpoint_with_no_schedulers_gets_none():
    whole, expected = run(by_epoch(3), param_scheduler=None)
    chosen = by_epoch(3, resume_schedule='checkpoint')
    assert resumed(whole, 2, chosen)[1] == from_on(2, expected)


def test_a_longer_run_is_refused_only_if_that_changes_its_schedule():
    first, _ = run(by_epoch(2), param_scheduler=COSINE)
    with pytest.raises(CheckpointError, match='the run went from 10 to 15 iterations'):
        resumed(first, 10, by_epoch(3), param_scheduler=COSINE)
    first, _ = run(by_epoch(2), param_scheduler=WARM)
    assert resumed(first, 10, by_epoch(3), param_scheduler=WARM)[0].iter == 15


def test_a_rate_that_a_hook_has_changed_refuses_no_restart():
    def halve(runner):
        runner.optim_wrapper.param_groups[0]['lr'] /= 2

    options = dict(hooks=[Do(after_train_epoch=halve)], param_scheduler=None)
    first, expected = run(by_epoch(3), **options)
    assert resumed(first, 7, by_epoch(3), **options)[1] == from_on(7, expected)


@pytest.mark.parametrize('kinds', [('Adam', 'AdamW'), ('AdamW', 'Adam')])
def test_adam_and_adamw_are_two_kinds(kinds):
    old, new = (dict(optimizer=dict(type=x, lr=0.1, weight_decay=0.1)) for x in kinds)
    first, _ = run(by_epoch(2), optim_wrapper=old)
    with pytest.raises(CheckpointError, match=rf'kind of optimizer \({kinds[0]}\)'):
        resumed(first, 3, by_epoch(2), optim_wrapper=new)


@pytest.mark.parametrize('change', CHANGES)
def test_under_config_it_is_that_of_a_run_of_the_new_config(change):
    first, longer = run(by_epoch(3))[0], by_epoch(5, resume_schedule='config')
    expected = run(longer, **CHANGES[change])[1]
    for iteration in (2, 10, 13):
        runner, values = resumed(first, iteration, longer, **CHANGES[change])
        assert values == from_on(iteration, expected)
        assert 'though since the checkpoint' not in log_of(runner)


@pytest.mark.parametrize('loop', [by_epoch(3), by_iter(7, val_interval=2)])
@pytest.mark.parametrize('saver', [{}, dict(by_epoch=True), dict(priority='HIGH')])
@pytest.mark.slow
def test_under_config_an_unchanged_run_ends_on_the_same_bits(loop, saver):
    if saver.get('by_epoch') and 'max_iters' in loop:
        saver = dict(save_param_scheduler=False)
    assert_resumes_exactly(dict(loop, resume_schedule='config'), saver=saver)


@pytest.mark.parametrize('resumable', [False, True])
def test_the_best_file_resumes_at_the_unbroken_runs_rate(resumable):
    saver = dict(
        by_epoch=True, save_best='count', rule='less', resumable_best=resumable
    )
    whole, expected = run(by_epoch(4), saver)
    path = f'{whole.work_dir}/best_count_epoch_1.pth'
    runner, values = run(by_epoch(4), resume=True, load_from=path)
    assert values == from_on(5, expected)
    assert ('moments are lost' not in log_of(runner)) is resumable
    assert (weights(runner) == weights(whole)) is resumable


def test_a_stock_loops_checkpoint_with_other_schedulers():
    first, _ = run(dict(by_epoch=True, max_epochs=2))
    with pytest.raises(CheckpointError, match="other schedulers.*='config'"):
        resumed(first, 3, by_epoch(2), **CHANGES['changed'])
    loop = by_epoch(2, resume_schedule='config')
    values = resumed(first, 3, loop, **CHANGES['changed'])[1]
    assert values == from_on(3, run(loop, **CHANGES['changed'])[1])


@pytest.mark.parametrize(
    'first_loop',
    [by_epoch, lambda n, **more: dict(by_epoch=True, max_epochs=n, **more)],
)
def test_a_validation_without_a_record_invents_no_best(first_loop):
    rise = lambda runner, metrics: metrics.update(error=runner.iter / 100)  # noqa: E731
    options = dict(
        hooks=[Do('HIGHEST', with_args=True, after_val_epoch=rise)],
        param_scheduler=dict(PLATEAU, rule='greater', threshold=0),
    )
    first, _ = run(first_loop(4, val_interval=2), **options)
    runner, values = resumed(
        first, 18, by_epoch(7, resume_schedule='config'), **options
    )
    assert {groups[-1][0] for groups in values.values()} == {0.05}
    assert 'The schedule leaves those out' in log_of(runner)


def test_any_ignored_setting_is_named():
    first, _ = run(dict(by_epoch=True, max_epochs=2))
    assert 'though since the checkpoint' not in log_of(
        resumed(first, 3, by_epoch(2))[0]
    )
    optimizer = dict(sgd()['optimizer'], nesterov=True)
    changed = dict(
        param_scheduler=[WARM, dict(STEPS, gamma=0.2)],
        optim_wrapper=dict(GROUPS, optimizer=optimizer),
    )
    once, _ = resumed(first, 3, by_epoch(2, resume_schedule='checkpoint'), **changed)
    for runner in (once, resumed(once, 5, by_epoch(2), **changed)[0]):
        assert 'gamma went from 0.5 to 0.2' in log_of(runner)
        assert 'nesterov went from False to True' in log_of(runner)


@pytest.mark.parametrize(
    ('wrapper', 'reason'),
    [
        (
            dict(GROUPS, optimizer=dict(type='AdamW', lr=0.01)),
            'another kind of optimizer',
        ),
        (sgd(), 'other parameter groups'),
    ],
)
def test_another_optimizer_is_refused_or_starts_without_moments(wrapper, reason):
    first, loop = run(by_epoch(2))[0], by_epoch(2, resume_schedule='config')
    with pytest.raises(CheckpointError, match=f"has {reason}.*='config'"):
        resumed(first, 3, by_epoch(2), optim_wrapper=wrapper)
    runner, values = resumed(first, 3, loop, optim_wrapper=wrapper)
    assert values == from_on(3, run(loop, optim_wrapper=wrapper)[1])
    assert f"has {reason}, so the optimizer's moments are lost" in log_of(runner)
    path = f'{first.work_dir}/iter_3.pth'
    assert run(by_epoch(1), optim_wrapper=wrapper, load_from=path)[0].iter == 5


def test_a_checkpoint_past_the_end_says_that_nothing_is_trained():
    runner, values = resumed(run(by_epoch(2))[0], 10, by_epoch(1))
    assert not values and 'past the 5 of the config' in log_of(runner)


def test_the_flag(capsys):
    main([CONFIG, '--work-dir', 'run'])
    options = ['train_cfg.max_epochs=3', 'optim_wrapper.optimizer.lr=0.5']
    flags = ['--work-dir', 'run', '--resume', '--resume-schedule', 'config']
    main([CONFIG, *flags, '--cfg-options', *options])
    stored = torch.load('run/epoch_3.pth', weights_only=False)
    assert stored['optimizer']['param_groups'][0]['lr'] == 0.5
    stock = config_with('train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=1)')
    with pytest.raises(SystemExit, match='2'):
        main([stock, *flags])
    assert 'needs an Omni train loop' in capsys.readouterr().err
    with pytest.raises(ConfigError, match="resume_schedule cannot be 'cfg'"):
        run(by_epoch(resume_schedule='cfg'))
