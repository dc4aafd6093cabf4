"""`like` copies an entry or a config file's, and merges the rest over it."""

from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from mmext_omni import ConfigError, OmniEvalHook, eval_history, preview_schedule
from mmext_omni.cli import test as test_command
from mmext_omni.cli import train as train_command
from tests.support.configs import CONFIG, config_with
from tests.support.toys import (
    Rows,
    by_epoch,
    by_iter,
    loader,
    log_of,
    rows,
    seen,
    train,
    validation,
)

WEB = dict(like='main', dataset=dict(origin='web', size=6))
OTHER = f"""
_base_ = {CONFIG!r}
train_dataloader = dict(batch_size=3, num_workers=7, dataset=dict(size=9, origin='far'))
val_dataloader = dict(dataset=dict(size=3))
val_evaluator = dict(prefix='far')
test_dataloader = dict(_base_.val_dataloader, dataset=dict(type='Rows', size=4))
test_evaluator = dict(type='MeanError')
"""


@DATASETS.register_module()
class Wrapper:
    def __init__(self, dataset=None, datasets=None, times=1):
        self.datasets = [DATASETS.build(one) for one in datasets or [dataset]]
        self.times = times

    def __len__(self):
        return self.times * len(self.datasets[0])

    def __getitem__(self, row):
        return self.datasets[0][row % len(self.datasets[0])]


def test_a_copy_trains_as_the_entry_written_out_does():
    main = loader(batch_size=3, shuffle=False, shift=100, drop_last=True)
    written = dict(main, dataset=dict(main['dataset'], origin='web', size=6))
    copied, plain = (train(by_iter(sources=dict(web=w)), main) for w in (WEB, written))
    assert seen(copied) == seen(plain)
    assert rows(copied, 'web')[:6] == list(range(100, 106))
    assert list(copied.train_loop.datasets) == ['main', 'web']
    assert 'Unused' not in log_of(copied)


def test_a_copy_of_a_copy_in_any_order_and_under_another_main_name():
    sources = dict(
        small=dict(like='web', batch_size=1),
        web=dict(WEB, like='coco'),
        fresh=dict(like='main', dataset=dict(_delete_=True, type='Rows', size=2)),
    )
    runner = train(by_iter(2, sources=sources, main_name='coco'), loader(shift=50))
    assert [step.origins for step in seen(runner, 'small')] == [['web'], ['web']]
    assert min(rows(runner, 'small')) >= 50
    assert set(rows(runner, 'fresh')) == {0, 1}


@pytest.mark.parametrize(
    'dataset',
    [dict(size=4, times=3), dict(times=3, dataset=dict(dataset=dict(size=4)))],
)
def test_keys_reach_the_dataset_that_takes_them(dataset):
    main = loader()
    inner = dict(type='Wrapper', dataset=main['dataset'], times=2)
    main['dataset'] = dict(type='Wrapper', dataset=inner)
    sources = dict(web=dict(like='main', dataset=dataset))
    datasets = train(by_iter(1, sources=sources), main).train_loop.datasets
    assert (len(datasets['main']), len(datasets['web'])) == (2 * 10, 3 * 2 * 4)


@pytest.mark.parametrize(
    ('sources', 'message'),
    [
        (dict(web=dict(like='mian')), "'web'.*'mian'.*main"),
        (dict(web=dict(like=3)), "'web'.*neither an entry nor a config file"),
        (dict(a=dict(like='b'), b=dict(like='a')), "'a' -> 'b' -> 'a'"),
        (dict(web=dict(like='gone.py')), "'web'.*no config file at 'gone.py'"),
        (dict(web=dict(like='empty.py')), "'web'.*has no train_dataloader"),
        (
            dict(a=dict(dataset=Rows(4)), b=dict(like='a', dataset=dict(size=2))),
            "'b'.*Rows that is already built.*_delete_=True",
        ),
    ],
)
def test_what_cannot_be_copied_is_refused(sources, message):
    Path('empty.py').write_text('x = 1')
    with pytest.raises(ConfigError, match=message):
        train(by_iter(sources=sources))


def test_cfg_options_on_main_reach_the_copy_in_training_and_in_the_preview(capsys):
    config = config_with(
        f'train_cfg = dict(sources=dict(web=dict({WEB}, _delete_=True)))'
    )
    train_command.main([config, '--cfg-options', 'train_dataloader.batch_size=3'])
    assert 'web 6 3 50.0%' in ' '.join(capsys.readouterr().out.split())
    schedule = preview_schedule(config, cfg_options={'train_dataloader.batch_size': 3})
    assert 'web ? 3 50.0%' in ' '.join(schedule.summary().split())


def test_a_set_copies_the_loader_and_the_evaluator():
    sets = dict(
        web=dict(like='main', dataloader=dict(dataset=dict(size=7))),
        named=dict(like='web', evaluator=dict(prefix='p')),
    )
    hook = OmniEvalHook(name='h', like='web', dataloader=dict(dataset=dict(size=2)))
    val = validation(val_cfg=dict(type='OmniValLoop', sources=sets))
    history = eval_history(train(by_epoch(1), hooks=[hook], **val))
    counts = {
        k: v for one in history for k, v in one['metrics'].items() if 'count' in k
    }
    assert counts == {'count': 5, 'web/count': 7, 'named/p/count': 7, 'h/count': 2}


def test_a_file_beside_the_config_serves_the_run_its_dump_and_the_test_command():
    Path('configs').mkdir()
    Path('configs/other.py').write_text(OTHER)
    Path('configs/mine.py').write_text(
        """
_base_ = 'other.py'
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(origin='main'))
val_dataloader, val_evaluator = dict(dataset=dict(size=5)), dict(prefix=None)
test_dataloader = dict(dataset=dict(size=6))
far = dict(far=dict(like='other.py'))
train_cfg = dict(sources=far)
val_cfg = dict(type='OmniValLoop', sources=far)
test_cfg = dict(type='OmniTestLoop', sources=far)
"""
    )
    runners = []
    for config, work_dir in [('configs/mine.py', 'run'), ('run/mine.py', 'again')]:
        cfg = Config.fromfile(config)
        cfg.work_dir = work_dir
        runners.append(Runner.from_cfg(cfg))
        runners[-1].train()
    assert seen(runners[0]) == seen(runners[1])
    assert seen(runners[0], 'far')[0].origins == ['far'] * 3
    assert eval_history(runners[0])[-1]['metrics']['far/far/count'] == 3

    for flags, line in [(['--val'], '"test/far/far/count": 3'), ([], 'far/count": 4')]:
        work_dir = f'test{len(flags)}'
        args = ['run/mine.py', 'run/epoch_2.pth', '--work-dir', work_dir, *flags]
        test_command.main(args)
        (history,) = Path(work_dir).glob('*/eval_history.jsonl')
        assert line in history.read_text()
