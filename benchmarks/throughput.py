"""Loading JPEGs from 16 sources, and across short epochs."""

import statistics
import time

import peers
from harness import interleave, ratio_row
from torch.utils.data import ConcatDataset
from workloads import Jpegs, clocked, loader, weighted

SOURCES, BATCH, WORKERS, STEPS, WARM_UP = 16, 8, 2, 320, 32
EPOCHS, EPOCH_LENGTH = 200, 4


def sixteen_sources(rival, jpegs):
    """Samples a second: once under way, and from the start to the last step."""
    datasets = [Jpegs(jpegs, 1000) for _ in range(SOURCES)]
    train_cfg = dict(by_epoch=False, max_iters=STEPS)
    began = time.perf_counter()
    if rival == 'ours':
        train_cfg, data = weighted(datasets, STEPS), loader(datasets[0], BATCH, WORKERS)
    elif rival == 'concatenated':
        data = loader(ConcatDataset(datasets), BATCH, WORKERS)
    else:
        data = getattr(peers, rival)(datasets, BATCH, WORKERS)
    clock = clocked(train_cfg, data)
    return BATCH / clock.per_iteration(WARM_UP), BATCH * STEPS / (
        clock.ends[-1] - began
    )


def short_epochs(train_cfg, jpegs):
    """The run's seconds, and the milliseconds' wait at epoch starts and elsewhere."""
    data = loader(Jpegs(jpegs, 2 * EPOCH_LENGTH), 2, WORKERS)
    clock = clocked(dict(train_cfg, max_epochs=EPOCHS), data, pause=0.005)
    waits = [1e3 * (begin - end) for begin, end in zip(clock.begins[1:], clock.ends)]
    at_starts = waits[EPOCH_LENGTH - 1 :: EPOCH_LENGTH]
    del waits[EPOCH_LENGTH - 1 :: EPOCH_LENGTH]
    return (
        clock.ends[-1] - clock.begins[0],
        statistics.median(at_starts),
        statistics.median(waits),
    )


def run(rounds, jpegs):
    # Imported before the clock starts, as our own package is.
    import lightning.pytorch.utilities  # noqa: F401
    import torchdata.nodes  # noqa: F401

    names = ('ours', 'concatenated', 'lightning', 'torchdata_nodes')
    results = interleave(
        rounds, **{name: (sixteen_sources, name, jpegs) for name in names}
    )
    steady, whole = (
        {n: [r[part] for r in results[n]] for n in names} for part in (0, 1)
    )
    work = 'samples per second, 16 sources, 2 workers'
    yield ratio_row(
        work,
        'one stock DataLoader over all the data',
        steady['ours'],
        steady['concatenated'],
        'a second',
        at_least=0.95,
    )
    work = f'the same, start-up included, {STEPS} steps'
    yield ratio_row(
        work,
        "a DataLoader per source, in Lightning's `CombinedLoader`",
        whole['ours'],
        whole['lightning'],
        'a second',
        at_least=1.3,
    )
    yield ratio_row(
        'the same',
        'torchdata.nodes, 2 process workers',
        whole['ours'],
        whole['torchdata_nodes'],
        'a second',
        at_least=1.0,
    )

    results = interleave(
        rounds,
        ours=(short_epochs, dict(type='OmniEpochTrainLoop'), jpegs),
        stock=(short_epochs, dict(by_epoch=True), jpegs),
    )
    ours, stock = (list(zip(*results[name])) for name in ('ours', 'stock'))
    yield ratio_row(
        'time for 200 epochs of 4 iterations',
        'the stock epoch loop',
        ours[0],
        stock[0],
        's',
        at_most=1,
    )
    yield ratio_row(
        "wait for an epoch's first batch",
        'the stock epoch loop',
        ours[1],
        stock[1],
        'ms',
    )
    yield ratio_row(
        'the same', 'our own wait for other batches', ours[1], ours[2], 'ms'
    )
