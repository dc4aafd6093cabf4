"""What an iteration costs when neither data nor model does."""

import numpy as np
from harness import interleave, ratio_row
from mmengine.hooks import Hook
from workloads import Trivial, clocked, loader, weighted

ITERATIONS, WARM_UP = 1500, 300


def one_source(train_cfg, seeded):
    data = loader(Trivial(8 * ITERATIONS, seeded), 8)
    return 1e6 * clocked(train_cfg, data).per_iteration(WARM_UP)


class Past(Hook):
    """Gives every log key a history, once all keys exist."""

    def __init__(self, length):
        self.length = length

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 100:
            for buffer in runner.message_hub.log_scalars.values():
                if buffer.max_length > 1:
                    past = np.ones(self.length), np.ones(self.length, int)
                    buffer._log_history, buffer._count_history = past


def many_sources(count, history=None, log_every=50):
    datasets = [Trivial(1000) for _ in range(count)]
    hooks = [Past(history)] if history else []
    train_cfg = weighted(datasets, 2 * ITERATIONS)
    clock = clocked(train_cfg, loader(datasets[0], 8), *hooks, log_every=log_every)
    return 1e6 * clock.per_iteration(2 * WARM_UP)


def run(rounds, jpegs):
    stock = dict(by_epoch=True, max_epochs=1)
    times = interleave(
        2 * rounds + 1,
        ours=(one_source, dict(type='OmniEpochTrainLoop', max_epochs=1), False),
        seeded=(one_source, stock, True),
        plain=(one_source, stock, False),
    )
    work = 'time per iteration, one source, batch 8, no workers'
    yield ratio_row(
        work,
        'the stock loop, seeding each sample',
        times['ours'],
        times['seeded'],
        'µs',
        at_most=1.05,
    )
    yield ratio_row(
        'the same', 'the plain stock loop', times['ours'], times['plain'], 'µs'
    )

    times = interleave(
        rounds, long=(many_sources, 4, 10**6), short=(many_sources, 4, 1000)
    )
    work = 'time per iteration, 1,000,000 iterations of log history'
    yield ratio_row(
        work, 'our own at 1,000', times['long'], times['short'], 'µs', at_most=1.2
    )

    for every in (50, 10):
        times = interleave(
            rounds,
            many=(many_sources, 100, None, every),
            few=(many_sources, 10, None, every),
        )
        work = f'time per iteration, 100 sources, a log line every {every}'
        yield ratio_row(
            work, 'our own at 10', times['many'], times['few'], 'µs', at_most=1.3
        )
