"""The time to the first step: after a resume, and on a huge dataset."""

import statistics
import tempfile
import time

from harness import Row, interleave, isolated, ratio_row, spread
from mmengine.dataset import DefaultSampler
from workloads import Jpegs, Trivial, clocked, loader

from mmext_omni import OmniSampler

ROWS, BATCH = 1_281_167, 32
OURS_AT, STOCK_AT = 100_000, 100
SAMPLERS = ('DefaultSampler', 'InfiniteSampler', 'OmniSampler')
OMNI, STOCK = dict(type='OmniIterTrainLoop'), dict(by_epoch=False)


def write_checkpoint(loop, iterations, folder):
    """A real run's, with its log history. The cursor fits all three samplers."""
    saver = dict(type='CheckpointHook', by_epoch=False)
    data = loader(Trivial(ROWS), BATCH)
    clocked(
        dict(loop, max_iters=iterations),
        data,
        checkpoint=saver,
        work_dir=folder,
        log_every=10_000,
    )


def first_step(loop, iteration, sampler, folder, jpegs):
    resume = (
        dict(resume=True, load_from=f'{folder}/iter_{iteration}.pth')
        if iteration
        else {}
    )
    began = time.perf_counter()
    data = loader(Jpegs(jpegs, ROWS), BATCH, 2, sampler)
    return clocked(dict(loop, max_iters=iteration + 1), data, **resume).ends[0] - began


def first_index(sampler, rows):
    began = time.perf_counter()
    next(iter(sampler(range(rows), seed=0)))
    return 1e3 * (time.perf_counter() - began)


def run(rounds, jpegs):
    with tempfile.TemporaryDirectory() as folder:
        isolated(write_checkpoint, OMNI, OURS_AT, folder)
        isolated(write_checkpoint, STOCK, STOCK_AT, folder)
        cases = {f'{s} at {at}': (OMNI, at, s) for s in SAMPLERS for at in (0, OURS_AT)}
        cases.update(
            {f'stock at {at}': (STOCK, at, 'InfiniteSampler') for at in (0, STOCK_AT)}
        )
        times = interleave(
            rounds,
            **{k: (first_step, *case, folder, jpegs) for k, case in cases.items()},
        )

    for sampler in SAMPLERS:
        extra = [
            a - b
            for a, b in zip(times[f'{sampler} at {OURS_AT}'], times[f'{sampler} at 0'])
        ]
        work = f'resume at iteration 100,000, `{sampler}`'
        yield Row(
            work,
            'our own cold start',
            spread(extra, ' s more'),
            'at most 1 s more',
            statistics.median(extra) <= 1,
        )
    stock = [
        cold + (resumed - cold) * OURS_AT / STOCK_AT
        for cold, resumed in zip(times['stock at 0'], times[f'stock at {STOCK_AT}'])
    ]
    slowest = [
        max(each) for each in zip(*(times[f'{s} at {OURS_AT}'] for s in SAMPLERS))
    ]
    work = f'the stock resume, timed at iteration {STOCK_AT} and scaled to 100,000'
    yield ratio_row(
        work, 'the slowest of those three', stock, slowest, 's', at_least=100
    )

    times = interleave(
        rounds,
        ours=(first_index, OmniSampler, 10**9),
        stock=(first_index, DefaultSampler, 10**6),
    )
    work = 'first index of `OmniSampler`, a billion rows'
    yield ratio_row(
        work, '`DefaultSampler`, a million rows', times['ours'], times['stock'], 'ms'
    )
