"""What 50,000 iterations leave behind in the process tree."""

import psutil
from harness import Row, isolated
from mmengine.hooks import Hook
from workloads import Trivial, loader, make_runner, weighted

ITERATIONS, FIRST = 50_000, 5_000


class Gauge(Hook):
    def __init__(self):
        self.readings = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        done = runner.iter + 1
        if done % 100 or not (
            FIRST <= done <= FIRST + 1000 or done >= ITERATIONS - 1000
        ):
            return
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        shared = sum(
            m.size
            for p in tree
            for m in p.memory_maps(grouped=False)
            if '/dev/shm' in m.path
        )
        logs = runner.message_hub.log_scalars.values()
        self.readings.append(
            (
                sum(process.num_fds() for process in tree),
                shared / 1e3,
                sum(process.memory_info().rss for process in tree) / 1e6,
                sum(column.nbytes for buffer in logs for column in buffer.data) / 1e6,
            )
        )


def soak():
    datasets, gauge = [Trivial(1000) for _ in range(4)], Gauge()
    make_runner(
        weighted(datasets, ITERATIONS + 100), loader(datasets[0], 8, workers=2), gauge
    ).train()
    return [
        [max(column) for column in zip(*part)]
        for part in (gauge.readings[:11], gauge.readings[-11:])
    ]


def run(rounds, jpegs):
    early, late = isolated(soak)
    against = 'iteration 5,000'
    for work, unit, before, after in zip(
        ('file descriptors', 'shared memory'), ('', ' kB'), early, late
    ):
        yield Row(
            f'{work} at iteration 50,000',
            against,
            f'{after:.0f} against {before:.0f}{unit}',
            'flat',
        )
    grown, logs = late[2] - early[2], late[3] - early[3]
    yield Row(
        'memory (RSS) at iteration 50,000',
        against,
        f'{grown:+.1f} MB, and {logs:.1f} MB of new log history',
        'log history only',
    )
