"""The memory of the whole process tree.

Runs first, in spawned processes: pages shared with the harness would count only half.
"""

import shutil

import psutil
from harness import interleave, ratio_row

STEPS = 160


def weigh_tree():
    """The PSS of all its processes, and whatever is in ``/dev/shm``, mapped or not."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    maps = (one for process in tree for one in process.memory_maps())
    private = sum(one.pss for one in maps if not one.path.startswith('/dev/shm'))
    return private + shutil.disk_usage('/dev/shm').used


def tree_megabytes(ours, sources, jpegs, first_cost=1):
    import peers
    from mmengine.hooks import Hook
    from workloads import Jpegs, loader, make_runner, weighted

    sizes, others = [], shutil.disk_usage('/dev/shm').used

    class Weigh(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            if runner.iter >= STEPS // 2 and runner.iter % 16 == 0:
                sizes.append(weigh_tree() - others)

    datasets = [Jpegs(jpegs, 1000, 1 if n else first_cost) for n in range(sources)]
    if ours:
        run = weighted(datasets, STEPS), loader(datasets[0], 8, workers=2)
    else:
        run = (
            dict(by_epoch=False, max_iters=STEPS),
            peers.loader_per_source(datasets, 8, 2),
        )
    make_runner(*run, Weigh()).train()
    return max(sizes) / 1e6


def run(rounds, jpegs):
    sizes = interleave(
        min(rounds, 3),
        'spawn',
        ours=(tree_megabytes, True, 16, jpegs),
        theirs=(tree_megabytes, False, 16, jpegs),
        two=(tree_megabytes, True, 2, jpegs),
        unequal=(tree_megabytes, True, 16, jpegs, 10),
        theirs_unequal=(tree_megabytes, False, 16, jpegs, 10),
    )
    work = 'memory, 16 sources, 2 workers'
    yield ratio_row(
        work,
        'a DataLoader per source',
        sizes['ours'],
        sizes['theirs'],
        'MB',
        at_most=0.45,
    )
    yield ratio_row(
        'the same',
        'our own at 2 sources',
        sizes['ours'],
        sizes['two'],
        'MB',
        at_most=1.1,
    )
    yield ratio_row(
        'the same, if one source costs 10 times the others',
        'a DataLoader per source',
        sizes['unequal'],
        sizes['theirs_unequal'],
        'MB',
        at_most=0.5,
    )
