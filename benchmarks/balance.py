"""Sources that cost unequally, weights that change, and many evaluation sets."""

import multiprocessing
import time

import peers
from harness import Row, interleave, isolated, ratio_row
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from workloads import (
    Clock,
    Idle,
    Jpegs,
    Trivial,
    clocked,
    loader,
    make_runner,
    weighted,
)

SLEEP, BATCH, IDEAL_SECONDS = 0.04, 4, 8
#: Cheap sources beside the slow one, their order, the workers, and the target.
MIXES = ((1, 'even', 2, 1.1), (3, 'even', 4, 1.1), (3, 'random', 8, 1.15))


class Sleepy(Trivial):
    def __getitem__(self, row):
        time.sleep(SLEEP)
        return super().__getitem__(row)


def slow_beside_cheap(cheap, order, workers):
    """The run's seconds, and those that it would take if no worker were ever idle."""
    datasets = [Sleepy(1000), *(Trivial(1000) for _ in range(cheap))]
    steps = round(IDEAL_SECONDS * workers / (SLEEP * BATCH)) * len(datasets)
    train_cfg, clock = weighted(datasets, steps, order=order), Clock()
    runner = make_runner(train_cfg, loader(datasets[0], BATCH, workers), clock)
    runner.train()
    slept = runner.message_hub.get_scalar('train/samples/main').current() * SLEEP
    return clock.ends[-1] - clock.start, slept / workers


def one_costly_in_sixteen(ours, jpegs):
    """Samples a second, once under way. Both take the sources in turn."""
    datasets = [Jpegs(jpegs, 1000, 1 if n else 10) for n in range(16)]
    if ours:
        run = weighted(datasets, 480, order='even'), loader(datasets[0], 8, 2)
    else:
        run = (
            dict(by_epoch=False, max_iters=480),
            peers.loader_per_source(datasets, 8, 2),
        )
    clock = clocked(*run)  # its last steps load nothing, and are not timed
    return 8 * 320 / (clock.ends[399] - clock.ends[79])


class Reweigh(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.train_loop.set_weights([1 + (runner.iter + n) % 4 for n in range(4)])


def reweighing(always, jpegs):
    datasets = [Jpegs(jpegs, 1000) if jpegs else Trivial(1000) for _ in range(4)]
    steps, hooks = 240 if jpegs else 2000, [Reweigh()] * always
    clock = clocked(weighted(datasets, steps), loader(datasets[0], 8, 2), *hooks)
    return 1e3 * clock.per_iteration(steps // 6)


class CountWorkers(BaseMetric):
    default_prefix = ''

    def process(self, data_batch, data_samples):
        self.results.append(len(multiprocessing.active_children()))

    def compute_metrics(self, results):
        return dict(workers=max(results))


class Scored(Idle):
    def val_step(self, data):
        return []


def validation_workers(sets):
    data = loader(Trivial(16), 4, workers=2)
    others = [dict(dataloader=dict(dataset=Trivial(16))) for _ in range(sets - 1)]
    runner = make_runner(
        dict(type='OmniEpochTrainLoop', max_epochs=1),
        loader(Trivial(16), 4),
        model=Scored(),
        val_cfg=dict(type='OmniValLoop', sources=others),
        val_dataloader=data,
        val_evaluator=[CountWorkers()],
    )
    return max(runner.val().values())


def run(rounds, jpegs):
    for cheap, order, workers, target in MIXES:
        runs = interleave(
            min(rounds, 3), ours=(slow_beside_cheap, cheap, order, workers)
        )
        work = (
            f'time, 1 slow source and {cheap} cheap, {order} order, {workers} workers'
        )
        yield ratio_row(work, 'the ideal', *zip(*runs['ours']), 's', at_most=target)

    rates = interleave(
        rounds,
        ours=(one_costly_in_sixteen, True, jpegs),
        theirs=(one_costly_in_sixteen, False, jpegs),
    )
    yield ratio_row(
        'samples per second, 16 sources, of which one costs 10 times the others',
        'a DataLoader per source',
        *rates.values(),
        'a second',
        at_least=1,
    )

    for samples, folder in (('JPEGs', jpegs), ('samples that cost nothing', None)):
        times = interleave(
            rounds, always=(reweighing, True, folder), never=(reweighing, False, folder)
        )
        work = f'time per iteration with `set_weights` at each, {samples}'
        yield ratio_row(work, 'never', *times.values(), 'ms', at_most=1.5)

    many, one = (isolated(validation_workers, sets) for sets in (8, 1))
    work = 'live workers, 8 validation sets of 2 persistent workers each'
    yield Row(work, 'one set', f'{many:.0f} against {one:.0f}', '2', many == 2)
