"""A replayed iteration has the very batches that the model was given."""

import math
import shlex
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.dist import is_distributed
from mmengine.registry import DATASETS
from mmengine.runner import Runner

from mmext_omni import current_source
from mmext_omni.check import replay, start
from mmext_omni.cli import report
from tests.support.checking import Checked
from tests.support.processes import on_ranks
from tests.support.toy_tasks import RUN
from tests.support.toys import (
    Do,
    Rows,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    log_of,
    net,
    source,
)

SOURCES = dict(web=source(7, 'web', batch_size=3), more=source(5, 'more'))
MIXES = dict(
    ratio=dict(type='RatioMix', ratio=[2, 1, 1]),
    weighted=dict(type='WeightedMix'),
    auto=dict(type='AutoMix', fixed=dict(web=0.5), interval=3),
    concat=dict(type='JointMix'),
    sum=dict(type='JointMix', combine='sum'),
)


def config(loop, **options):
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=5)
    settings = dict(RUN, model=dict(type='Net'), train_cfg=loop, work_dir='run')
    settings.update(default_hooks=dict(checkpoint=saver), randomness=dict(seed=None))
    return Config({**settings, **options})


def received(cfg, *hooks, **options):
    """The rows and the random draws of each forward pass, by iteration."""
    seen = {}

    def note(runner):
        steps = net(runner).seen[counts[-1] :]
        seen[runner.iter + 1] = [(step.rows, step.noise) for step in steps]

    counts, cfg = [], cfg.copy()
    cfg.update(options)
    if is_distributed():
        cfg.update(launcher='pytorch', model_wrapper_cfg=dict(device_ids=None))
    runner = Runner.from_cfg(cfg)
    before = Do(before_train_iter=lambda runner: counts.append(len(net(runner).seen)))
    for hook in (before, Do(after_train_iter=note), *hooks):
        runner.register_hook(hook)
    with suppress(InterruptedError):
        runner.train()
    return seen


def replayed(cfg, iteration, rank=0):
    history, stretch = replay.find_stretch(Path('run').absolute(), iteration)
    found = []

    def load(runner):
        batches = replay.Replay(runner, history, stretch)
        assert not batches.unconfirmed(iteration)
        found.extend(one.loaded.batch for one in batches.batches(iteration, rank))

    with start.trial_config(cfg) as trial:
        trial.randomness.seed = history.header.seed
        start.TakeOver(load).run(start.build_runner(trial))
    return [(batch['rows'].tolist(), batch['noise'].tolist()) for batch in found]


@pytest.mark.parametrize('mix', MIXES)
def test_under_each_mix(mix):
    cfg = config(by_epoch(2, sources=SOURCES, mix=MIXES[mix], epoch_length=6))
    seen = received(cfg)
    for iteration in (1, 7, 12):
        found = replayed(cfg, iteration)
        assert found == seen[iteration][: len(found)]  # AutoMix's probes follow
        assert len(found) == len(seen[iteration]) or mix == 'auto'


def kill(runner):
    raise InterruptedError


def test_after_a_change_of_weights_and_a_resume_with_workers():
    cfg = config(by_iter(600, sources=SOURCES, mix=MIXES['weighted']))
    cfg.train_dataloader.num_workers = 1
    steer = at_iter(2, lambda runner: runner.train_loop.set_weights([0, 1, 5]))
    first = received(cfg, steer, at_iter(8, kill))
    assert replayed(cfg, 9) == first[9]  # which was given up
    time.sleep(1)  # for a log folder of another name
    steer = at_iter(5, lambda runner: runner.train_loop.set_weights([1, 0, 0]))
    second = received(cfg, steer, at_iter(13, kill), resume=True)
    assert first[9] != second[9]
    for iteration, seen in {
        4: first,
        5: first,
        6: second,
        9: second,
        14: second,
    }.items():
        assert replayed(cfg, iteration) == seen[iteration]


@pytest.mark.slow
def test_on_every_rank():
    cfg = config(by_iter(9, sources=SOURCES, mix=MIXES['ratio']))
    by_rank = on_ranks(received, cfg, world_size=3)
    for rank, seen in enumerate(by_rank):
        assert replayed(cfg, 8, rank) == seen[8]
    checked = Checked(cfg, '--iter', 8, '--rank', 2)
    rows = [f'row {row}' for of_step, _ in by_rank[2][8] for row in of_step]
    assert [caption for (caption,), _ in checked.figures()] == rows


def test_the_page_says_what_cannot_be_replayed(capsys):
    stream = dict(dataset=dict(type='Stream', size=8))
    cfg = config(by_iter(4, sources=dict(stream=stream)))
    received(cfg)
    (warning,) = Checked(cfg, '--iter', 3).warnings
    assert "'stream' cannot be loaded again: it is a stream" in warning

    changed = Checked(
        cfg, '--iter', 3, '--cfg-options', 'train_dataloader.dataset.noisy=False'
    )
    assert 'a batch nearby now has other pixels' in changed.warnings[0]
    for flags, message in {
        '--iter 3 --cfg-options train_dataloader.batch_size=3': 'gives other rows',
        '--iter 5': 'It has those from 1 to 4',
        '--iter 3 --rank 1': 'unknown rank 1',
    }.items():
        with pytest.raises(SystemExit, match='2'):
            Checked(cfg, *flags.split())
        assert message in capsys.readouterr().err


@DATASETS.register_module()
class Spoilt(Rows):
    """Row 5 is multiplied by `factor`, on the rank that loads it."""

    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = float(factor)

    def get_data_info(self, row):
        return dict(img_path=f'{self.origin}/{row}.jpg')

    def __getitem__(self, row):
        sample = super().__getitem__(row)
        return dict(sample, inputs=sample['inputs'] * (self.factor if row == 5 else 1))


def with_a_nan(mix, iterations=4):
    web = dict(
        dataset=dict(type='Spoilt', factor='nan', size=8, origin='web'), shuffle=False
    )
    cfg = config(
        by_iter(iterations, sources=dict(web=web, more=source(8, 'more')), mix=mix)
    )
    cfg.default_hooks.checkpoint = None
    cfg.randomness = dict(seed=0)  # under some seeds, an ordinary loss is a spike too
    logs = []
    received(cfg, Do(after_train=lambda runner: logs.append(log_of(runner))))
    return [line for line in logs[0].splitlines() if 'The loss is' in line]


@pytest.mark.parametrize('mix', [None, MIXES['sum']])
def test_a_nan_is_reported_once_with_its_source_and_files(mix):
    (line,) = with_a_nan(mix)
    assert "iteration 3 on rank 0, on a batch of source 'web', rows [4, 5]." in line
    assert "Its files: 'web/4.jpg', 'web/5.jpg'." in line
    checked = Checked(*shlex.split(line.partition('omni-check')[2]))
    assert [caption for caption, _ in checked.figures('Step')][2:4] == [
        ['web/4.jpg', 'row 4'],
        ['web/5.jpg', 'row 5', 'it holds a NaN or an infinity'],
    ]


@pytest.mark.slow
def test_a_nan_on_another_rank_blames_none_of_rank_0s_files(capsys):
    with pytest.raises(FloatingPointError) as error:
        on_ranks(with_a_nan, None, 100)
    _, line = str(error.value).splitlines()
    assert "iteration 2 on rank 1, on a batch of source 'web', rows [5, 7]" in line
    report.main(['run', '--not-show'])
    spikes = [one for one in capsys.readouterr().out.splitlines() if 'spike:' in one]
    (spike,) = spikes
    assert spike.endswith(
        "'web' or its gradient was not finite at iteration 2 on rank 1"
    )


@pytest.mark.parametrize('at', [3, 333])
def test_the_report_names_a_spike_that_the_log_averages_away(at, capsys):
    def spike(runner):
        factor = 50 if runner.iter == at - 1 else 1
        net(runner).parse_losses = lambda losses: (
            0 * losses['loss'],
            dict(loss=torch.tensor(factor + runner.iter % 3 / 10)),
        )

    cfg = config(
        by_iter(400), train_dataloader=loader(), default_hooks=dict(checkpoint=None)
    )
    seen = received(cfg, Do(before_train_iter=spike))
    capsys.readouterr()
    report.main(['run', '--not-show'])
    *_, line, command, _, _ = capsys.readouterr().out.splitlines()
    ratio = {3: 45.6, 333: 41.8}[at]
    assert (
        f"'main' was 50.2, {ratio} times its usual highest, at iteration {at}" in line
    )
    checked = Checked(*shlex.split(command)[1:])
    assert [c for (c,), _ in checked.figures()] == [f'row {r}' for r in seen[at][0][0]]


def test_a_gradient_that_is_not_finite_blames_its_own_step_and_not_the_next(capsys):
    def spoil(runner):
        first = next(runner.model.parameters())
        is_due = lambda: (runner.iter, current_source()) == (2, 'web')  # noqa: E731
        first.register_hook(lambda grad: grad * (math.nan if is_due() else 1))

    cfg = config(by_iter(6, sources=dict(web=source(8, 'web', shuffle=False))))
    cfg.default_hooks.checkpoint, logs = None, []
    note = Do(
        before_train=spoil, after_train=lambda runner: logs.append(log_of(runner))
    )
    received(cfg, note)
    (line,) = (line for line in logs[0].splitlines() if 'To see it' in line)
    assert (
        "gradient was not at iteration 3 on rank 0, on a batch of source 'web'" in line
    )
    report.main(['run', '--not-show'])
    (spike,) = (
        one for one in capsys.readouterr().out.splitlines() if 'not finite' in one
    )
    assert "'web' or its gradient was not finite at iteration 3" in spike


def test_the_printed_command_works_from_another_folder(monkeypatch):
    (line,) = with_a_nan(None)
    Path('elsewhere').mkdir()
    monkeypatch.chdir('elsewhere')
    checked = Checked(*shlex.split(line.partition('omni-check')[2]))
    assert len(checked.figures('Step')) == 6 and Path.cwd().name == 'elsewhere'
