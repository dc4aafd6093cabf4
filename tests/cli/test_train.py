from pathlib import Path

import pytest
import torch

from mmext_omni.cli.train import main
from tests.support.configs import CONFIG, config_with
from tests.support.processes import run_tool
from tests.support.toys import needs_gpu


@pytest.mark.slow
def test_the_script_trains_from_a_checkout():
    done = run_tool('train.py', CONFIG, '--local-rank', '0')
    assert done.returncode == 0, done.stderr
    assert 'loss/web' in done.stdout
    assert Path('work_dirs/toy_config/epoch_2.pth').exists()


def test_it_runs_a_stock_config(capsys):
    config = config_with('train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=1)')
    main([config, '--work-dir', 'out'])
    assert 'Epoch(val) [1]' in capsys.readouterr().out
    assert Path('out/epoch_1.pth').exists()


def test_flags(capsys):
    options = ['auto_scale_lr.base_batch_size=8', 'train_cfg.max_epochs=1']
    main([CONFIG, '--no-validate', '--auto-scale-lr', '--cfg-options', *options])
    out = capsys.readouterr().out
    assert 'lr: 1.0000e-02' in out
    assert 'Epoch(val)' not in out
    assert 'Epoch(train) [2]' not in out


@pytest.mark.parametrize(
    ('text', 'flags', 'message'),
    [
        (
            "train_cfg = dict(sources={'global': dict(like='web')})",
            [],
            "train_cfg.sources has the key 'global', but mmengine cannot save",
        ),
        (
            """train_cfg = dict(sources={"kid's": dict(like='web')})""",
            [],
            'Choose another name',
        ),
        (
            """train_dataloader = dict(labels={"kid's": None})""",
            [],
            """Write pairs instead: labels=[("kid's", None)]""",
        ),
        (
            "train_cfg = dict(mix=dict(type='RatioMix', ratio=[1]))",
            [],
            'needs 2 values',
        ),
        ("model = dict(type='Nte')", [], 'Nte is not in the'),
        ('model = dict(drop=1)', [], "unexpected keyword argument 'drop'"),
        ('model = dict(', [], 'SyntaxError'),
        ('model = undefined', [], "NameError: name 'undefined'"),
        ("custom_imports = dict(imports=['nowhere'])", [], "No module named 'nowhere'"),
        ('train_cfg = dict(by_epoch=True)', [], 'Only one of `type` or `by_epoch`'),
        ('train_cfg = None', [], 'has no train_cfg'),
        ('', ['--auto-scale-lr'], 'Add auto_scale_lr=dict(base_batch_size=...)'),
        ('', ['--launcher', 'slurm'], 'needs SLURM_PROCID'),
    ],
)
def test_a_mistake_ends_in_a_short_message(text, flags, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main([config_with(text), *flags])
    error = capsys.readouterr().err
    assert caught.value.code == 2
    assert error.startswith('error: ')
    assert message in error
    assert len(error.splitlines()) <= 2


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine without a GPU')
def test_amp_says_that_it_needs_a_gpu(capsys):
    with pytest.raises(SystemExit):
        main([CONFIG, '--amp'])
    assert '--amp needs a GPU' in capsys.readouterr().err


@needs_gpu
def test_amp(capsys):
    main([CONFIG, '--amp'])
    assert 'AmpOptimWrapper' in capsys.readouterr().out


def test_a_missing_config(capsys):
    with pytest.raises(SystemExit):
        main(['nope.py'])
    assert capsys.readouterr().err == "error: there is no config file at 'nope.py'.\n"


def test_tracebacks_stay_for_faults_in_training_and_on_request():
    with pytest.raises(KeyError):
        main([config_with("model = dict(type='Nte')"), '--traceback'])
    with pytest.raises(KeyError, match='main'):
        main([config_with("model = dict(heads=['other'])")])


def test_resume_starts_afresh_from_pretrained_weights_and_then_goes_on(capsys):
    main([CONFIG, '--work-dir', 'pretrained'])
    command = [config_with("load_from = 'pretrained/epoch_2.pth'"), '--resume']
    capsys.readouterr()
    main(command)
    out = capsys.readouterr().out
    assert 'starting afresh' in out
    assert 'Load checkpoint from pretrained/epoch_2.pth' in out
    assert 'Epoch(train) [1]' in out
    main([*command, '--cfg-options', 'train_cfg.max_epochs=3'])
    assert 'resumed epoch: 2, iter: 8' in capsys.readouterr().out
    main([*command, 'work_dirs/mine/epoch_1.pth'])
    assert 'resumed epoch: 1, iter: 4' in capsys.readouterr().out


def test_resume_after_a_kill_between_the_first_checkpoint_and_its_pointer(capsys):
    saver = "default_hooks = dict(checkpoint=dict(type='OmniCheckpointHook'))"
    main([config_with(saver), '--work-dir', 'run'])
    Path('run/last_checkpoint').rename('run/.last_checkpoint.next')
    main(['mine.py', '--work-dir', 'run', '--resume'])
    assert 'resumed epoch: 2' in capsys.readouterr().out


@pytest.mark.parametrize('cut', ['', 'run', 'run/epo'])
def test_resume_after_a_kill_while_the_next_pointer_was_written(cut, capsys):
    saver = "default_hooks = dict(checkpoint=dict(type='OmniCheckpointHook'))"
    main([config_with(saver), '--work-dir', 'run'])
    Path('run/.last_checkpoint.next').write_text(cut)
    main(['mine.py', '--work-dir', 'run', '--resume'])
    assert 'resumed epoch: 2' in capsys.readouterr().out
