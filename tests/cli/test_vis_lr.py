from pathlib import Path

import pytest
from PIL import Image

from mmext_omni.cli.vis_lr import main
from tests.support.configs import CONFIG, config_with
from tests.support.processes import ENV, run_tool


@pytest.mark.slow
def test_with_no_display_it_saves_a_png_and_leaves_nothing_else():
    env = dict(ENV, DISPLAY='', WAYLAND_DISPLAY='')
    done = run_tool('vis_lr.py', CONFIG, '-d', '1,000', 'web=60', '-n', '4', env=env)
    assert done.returncode == 0, done.stderr
    assert [path.name for path in Path().iterdir()] == ['toy_config_lr.png']
    assert str(Path('toy_config_lr.png').absolute()) in done.stdout
    summary = ' '.join(done.stdout.split())
    for fact in (
        'per epoch 125',
        'total batch 8',
        'LR scale 1',
        'peak lr 0.04',
        'final lr 0.04',
        'web 60 2 50.0% 31.25',
    ):
        assert fact in summary


def test_flags_and_several_configs():
    plateau = config_with(
        "param_scheduler = dict(type='ReduceOnPlateauMomentum', patience=0)"
    )
    options = ['train_cfg.max_epochs=3', 'optim_wrapper.optimizer.momentum=0.5']
    flags = [
        '--not-show',
        '-p',
        'momentum',
        '--log-y',
        '--style',
        'ticks',
        '--window-size',
        '8*4',
    ]
    flags += ['-s', 'out.png', '--export', 'out.csv', '--metrics', '1,2', '3']
    main([CONFIG, plateau, *flags, '--cfg-options', *options])
    assert Image.open('out.png').size == (1200, 600)
    assert Path('out_1_toy_config.csv').read_text().splitlines()[-1] == '11,2,0.5'
    assert Path('out_2_mine.csv').read_text().splitlines()[-1] == '11,2,0.05'


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['nope.py'], "no config file at 'nope.py'"),
        (['--window-size', '12by7'], "--window-size is '12by7'"),
        (['--window-size', '0*7'], "--window-size is '0*7'"),
        (['--style', 'pretty'], "invalid choice: 'pretty'"),
        (['-d', '0'], "--dataset-size got '0'"),
        (['-d', 'web=1.5'], "--dataset-size got 'web=1.5'"),
        (['-d', 'wbe=5'], "Did you mean 'web'"),
        (['-n', '0'], '--ngpus must be'),
        (['-s', 'no/where.png'], "cannot write to 'no/where.png'"),
        (['-s', '.'], 'is a folder'),
        (['-s', 'lr.doc'], "cannot be '.doc'"),
        (['--export', 'lr.xls'], "cannot be '.xls'"),
        (['--metrics', 'nope.csv'], 'neither numbers nor a file'),
    ],
)
def test_bad_input_gets_one_line_before_the_simulation(flags, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main([CONFIG, *flags, '--not-show'])
    out, error = capsys.readouterr()
    assert (caught.value.code, out, error.count('\n')) == (2, '', 1)
    assert message in error
    assert list(Path().iterdir()) == []
