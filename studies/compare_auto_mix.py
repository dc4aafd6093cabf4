"""Set AutoMix, with its defaults, beside the target alone, equal and tuned weights.

Each task has one candidate that helps and three that harm. The best fixed weights know
which is which: only the target's share is searched, on the validation split and with
seeds of its own. Every way has the same optimizer and number of steps.
"""

import argparse
import multiprocessing
import statistics
import sys

from compare_mixes import (
    BATCH,
    ROOT,
    STEPS,
    TUNING_SEEDS,
    digits_config,
    spread,
    train_and_test,
)
from regression_task import regression_config

#: The sizes of each task's target: labels per class, or rows.
TASKS = {
    'digits': (2, 10, 50),
    'digits, BatchNorm': (2, 10, 50),
    'regression': (20, 100),
}
TARGET_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)
#: Which of the candidates each has; the first is the one that helps.
NONE, HELPFUL, ALL, HARMFUL = slice(0), slice(1), slice(None), slice(1, None)
EQUAL, AUTO = dict(type='WeightedMix', order='even'), dict(type='AutoMix')


def run(task, size, candidates, mix, seed, split):
    """The score, the passes for each step, and the helpful source's share."""
    if task == 'regression':
        cfg = regression_config(size, seed, split)
    else:
        cfg = digits_config('auto', {'model.norm': task != 'digits'}, size, seed, split)
        cfg.train_cfg.norm_statistics = 'all'
    sources = list(cfg.train_cfg.sources.items())
    cfg.train_cfg.sources, cfg.train_cfg.mix = dict(sources[candidates]), mix
    score, samples, runner = train_and_test(cfg)
    drawn = runner.message_hub.log_scalars.get(f'train/samples/{sources[0][0]}')
    helpful = drawn.current() if drawn else 0
    return score, samples / (STEPS * BATCH), 100 * helpful / (STEPS * BATCH)


def row(pool, task, size, seeds):
    def runs(candidates, mix, seeds=range(seeds), split='test'):
        jobs = [(task, size, candidates, mix, seed, split) for seed in seeds]
        return list(zip(*pool.starmap(run, jobs)))

    def fixed(share):
        return dict(EQUAL, weights=[share, 1 - share])

    def validated(share):
        return statistics.mean(runs(HELPFUL, fixed(share), TUNING_SEEDS, 'val')[0])

    def gain(scores, baseline):
        return spread([a - b for a, b in zip(scores, baseline)], '+')

    share = max(TARGET_SHARES, key=validated)
    alone, best = runs(NONE, EQUAL)[0], runs(HELPFUL, fixed(share))[0]
    (auto, passes, helpful), wary = runs(ALL, AUTO), runs(HARMFUL, AUTO)[0]
    cells = [
        f'{task}, {size}',
        f'{statistics.mean(alone):.1f}',
        f'{statistics.mean(runs(ALL, EQUAL)[0]):.1f}',
        f'{statistics.mean(best):.1f} ({1 - share:.0%})',
        f'{statistics.mean(auto):.1f} ({statistics.mean(helpful):.0f}%)',
        gain(auto, best),
        f'{statistics.mean(runs(HARMFUL, EQUAL)[0]):.1f}',
        f'{statistics.mean(wary):.1f}',
        gain(wary, alone),
    ]
    return f'| {" | ".join(cells)} |', max(passes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=10)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    parser.add_argument('--tasks', nargs='+', choices=TASKS, default=TASKS)
    args = parser.parse_args()
    print(
        '| task, size | alone | equal | best fixed | `AutoMix` | over best fixed '
        f'| harmful: equal | `AutoMix` | over alone |\n{"|---" * 9}|'
    )
    most_passes = 0
    with multiprocessing.Pool(args.jobs, maxtasksperchild=50) as pool:
        for task in args.tasks:
            for size in TASKS[task]:
                line, passes = row(pool, task, size, args.seeds)
                most_passes = max(most_passes, passes)
                print(line, flush=True)
    print(f'\nProbes added {most_passes - 1:.1%} to the forward and backward passes.')


if __name__ == '__main__':
    sys.path.insert(0, str(ROOT))
    import mmext_omni  # noqa: F401

    main()
