from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner

from mmext_omni import eval_history
from mmext_omni.cli import test as test_command
from mmext_omni.cli.export import main
from tests.support.processes import run_tool
from tests.support.toy_tasks import RUN, both_sets, headed, omni, two_sources

EMA = [dict(type='EMAHook', momentum=0.3, update_buffers=True)]


def trained(model, **options):
    settings = dict(RUN, model=model, train_cfg=two_sources(), **both_sets(), **options)
    Config(dict(settings, work_dir='run')).dump('mine.py')
    (runner := Runner.from_cfg(Config.fromfile('mine.py'))).train()
    return eval_history(runner)[-1]['metrics']


def exported_score(*flags):
    main(['mine.py', 'run/iter_4.pth', '--out', 'out', *flags])
    text = Path('out/config.py').read_text()
    assert 'omni' not in text.lower()
    assert torch.load('out/model.pth', weights_only=True)['meta']['cfg'] == text
    cfg = Config.fromfile('out/config.py')
    cfg.update(work_dir='test', load_from='out/model.pth')
    return Runner.from_cfg(cfg).test()['error']


@pytest.mark.parametrize('hooks', [[], EMA])
@pytest.mark.parametrize(
    ('flags', 'key'),
    [
        ([], 'error'),
        (['--task', 'web'], 'web/error'),
        (['--source', 'web'], 'web/error'),
    ],
)
def test_a_task_scores_what_it_scored_in_the_run(flags, key, hooks, capsys):
    model = omni(web=headed(3, gain=2), separate_norm=['web'])
    metrics = trained(model, custom_hooks=hooks)
    assert exported_score(*flags) == metrics[key]
    printed = capsys.readouterr().out
    assert ('the EMA weights of task' in printed) == bool(hooks)
    assert ("statistics are those of 'web'" in printed) == bool(flags)


@pytest.mark.parametrize(('like_main', 'gain'), [([], 2), (['web'], 3)])
def test_the_config_has_the_settings_that_the_task_ran_with(like_main, gain):
    metrics = trained(omni(headed(gain=3), web=headed(3, gain=2), like_main=like_main))
    assert exported_score('--task', 'web') == metrics['web/error']
    assert Config.fromfile('out/config.py').model.backbone.gain == gain


def test_a_task_with_no_set_says_what_it_lacks(capsys):
    trained(omni())
    flags = '--task', 'web', '--cfg-options', 'val_cfg.sources.web=None'
    main(['mine.py', 'run/iter_4.pth', '--out', 'out', *flags])
    assert 'Add a set of this task to val_cfg.sources' in capsys.readouterr().out


@pytest.mark.parametrize(
    'model',
    [
        headed(),
        dict(type='OmniModel', tasks=dict(main=headed()), separate_norm=['web']),
    ],
)
def test_a_source_of_a_run_with_one_task(model):
    hooks = [dict(type='OmniEvalHook', name='initial', initial=True)]
    metrics = trained(model, custom_hooks=hooks)
    assert exported_score('--source', 'web') == metrics['web/error']


@pytest.mark.slow
def test_the_script_runs_from_a_checkout():
    trained(omni())
    done = run_tool('export.py', 'run/mine.py', 'run/iter_4.pth', '--out', 'a b')
    assert done.returncode == 0, done.stderr
    assert Path('a b/model.pth').exists()


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['--task', 'wbe'], "cannot be 'wbe'. Did you mean 'web'"),
        (
            ['--task', 'web', '--source', 'main'],
            "source of task 'web' cannot be 'main'",
        ),
        (['--source', 'wbe'], "cannot be 'wbe'"),
        (['--cfg-options', 'model.tasks.web.classes=4'], 'not of this config: size'),
        (
            ['--cfg-options', 'model.shared=backbone.norm', '--task', 'web'],
            'lacks tasks.web.back',
        ),
        (['--cfg-options', 'model.tasks.web.backbone.norm=none'], 'other weights'),
        (['--out', 'taken'], 'config.py exists'),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(flags, message, capsys):
    trained(omni(separate_norm=['web']))
    Path('taken').mkdir()
    Path('taken/config.py').write_text('mine')
    with pytest.raises(SystemExit, match='2'):
        main(['mine.py', 'run/iter_4.pth', '--out', 'out', *flags])
    assert message in capsys.readouterr().err
    assert not Path('out').exists() and Path('taken/config.py').read_text() == 'mine'


def test_a_shared_part_that_no_config_could_describe_is_refused(capsys):
    options = dict(shared=['backbone.norm'], like_main=['web'])
    trained(omni(web=headed(norm='none'), **options))
    with pytest.raises(SystemExit, match='2'):
        main(['mine.py', 'run/iter_4.pth', '--out', 'out', '--task', 'web'])
    assert 'has no config of its own to copy, and differs' in capsys.readouterr().err


def test_a_model_that_was_trained_with_an_override(capsys):
    settings = dict(RUN, model=omni(), train_cfg=two_sources(), **both_sets())
    Config(dict(settings, work_dir='run')).dump('mine.py')
    (cfg := Config.fromfile('mine.py')).merge_from_dict(
        {'model.tasks.main.backbone.gain': 3}
    )
    (runner := Runner.from_cfg(cfg)).train()
    with pytest.raises(SystemExit):
        main(['mine.py', 'run/iter_4.pth', '--out', 'out'])
    assert 'model.tasks.main.backbone.gain went from 3 to' in capsys.readouterr().err
    test_command.main(['mine.py', 'run/iter_4.pth', '--val'])
    assert '- model.tasks.main.backbone.gain went from 3 to' in capsys.readouterr().out

    meant = '--cfg-options', 'model.tasks.main.backbone.gain=2'
    main(['mine.py', 'run/iter_4.pth', '--out', 'changed', *meant])
    assert Config.fromfile('changed/config.py').model.backbone.gain == 2
    main(['run/iter_4.pth', '--out', 'out'])
    cfg = Config.fromfile('out/config.py')
    cfg.update(work_dir='test', load_from='out/model.pth')
    score = eval_history(runner)[-1]['metrics']['error']
    assert Runner.from_cfg(cfg).test()['error'] == score


def test_a_change_in_a_tasks_own_file_is_refused(capsys):
    Config(dict(model=headed(3))).dump('web.py')
    metrics = trained(omni(web=dict(like='web.py')))
    Config(dict(model=headed(3, gain=2))).dump('web.py')
    with pytest.raises(SystemExit):
        main(['mine.py', 'run/iter_4.pth', '--out', 'out', '--task', 'web'])
    assert 'task_files.web.model.backbone.gain went from' in capsys.readouterr().err
    Path('web.py').unlink()
    main(['run/iter_4.pth', '--out', 'out', '--task', 'web'])
    cfg = Config.fromfile('out/config.py')
    cfg.update(work_dir='test', load_from='out/model.pth')
    assert Runner.from_cfg(cfg).test()['error'] == metrics['web/error']


def test_a_test_refuses_a_checkpoint_that_lacks_a_scored_task(capsys):
    trained(omni())
    stored = torch.load('run/iter_4.pth', weights_only=False)
    del stored['state_dict']['tasks.web.head.weight']
    torch.save(stored, 'part.pth')
    with pytest.raises(SystemExit):
        test_command.main(['mine.py', 'part.pth', '--val'])
    assert "lacks 'head.weight' of task 'web'" in capsys.readouterr().err
    without = '--cfg-options', 'val_cfg.sources.web=None'
    test_command.main(['mine.py', 'part.pth', '--val', *without])
    assert 'error: ' in capsys.readouterr().out
    (cfg := Config.fromfile('mine.py')).update(load_from='part.pth', work_dir='tuned')
    (runner := Runner.from_cfg(cfg)).train()
    assert 'web/error' in runner.val()
