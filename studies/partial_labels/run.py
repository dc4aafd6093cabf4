"""Measure what the rule for partial labels wins back, with mmdet and mmseg.

DATA has `bccd` and `kangaroo`, each with `img/` and COCO files, and `camvid`, with
`img/*.jpg` and `mask/*.png` in `train` and `test`. All images are 256 by 192.
"""

import argparse
import multiprocessing
import statistics
from functools import partial
from pathlib import Path

import plot
import splits
from runs import OWN_IMAGES, SEGMENTORS, Run, scores_of

DETECTORS = 'RetinaNet', 'RTMDet', 'YOLOX', 'Faster R-CNN'


class Study:
    def __init__(self, pool, score, seeds, out):
        self.pool, self.score, self.seeds, self.out = pool, score, range(seeds), out

    def start(self, model, split, *ways, start=''):
        """Start a run for each seed and way. The ways' classes make one result."""
        runs = [
            [Run(model, split, way, seed, start) for way in ways] for seed in self.seeds
        ]
        return [
            [self.pool.apply_async(self.score, [run]) for run in one] for one in runs
        ]


def means(pending, classes=None):
    """Each seed's mean over the classes."""
    by_seed = [
        {k: v for part in seed for k, v in part.get().items()} for seed in pending
    ]
    return [statistics.mean(one[name] for name in classes or one) for one in by_seed]


def cell(scores):
    spread = statistics.stdev(scores) if len(scores) > 1 else 0
    return f'{statistics.mean(scores):.1f} ± {spread:.1f}'


def won_back(full, plain, rule):
    """The rule's share of the gap, if that is over twice the seeds' deviation."""
    gap, gain = (statistics.mean(one) - statistics.mean(plain) for one in (full, rule))
    noise = max(statistics.pstdev(full), statistics.pstdev(plain))
    return f'{gain / gap:.0%}' if gap > 2 * noise else 'no gap'


def row(*cells):
    print(f'| {" | ".join(cells)} |', flush=True)


def heading(*titles):
    print()
    row(*titles)
    print('|---' * len(titles) + '|')


def merges(study):
    cases = [(model, split) for model in DETECTORS for split in ('cells 1', 'cells 2')]
    cases += [(SEGMENTORS[0], 'street 1'), (SEGMENTORS[0], 'street 2')]
    cases += [(SEGMENTORS[1], 'street 2')]
    ways = ['full'], ['plain'], ['only 0', 'only 1'], ['rule']
    pending = {case: [study.start(*case, *way) for way in ways] for case in cases}
    heading(
        'model',
        'split',
        'full labels',
        'plain merge',
        'a model for each',
        'the rule',
        'won back',
    )
    for case, results in pending.items():
        scores = list(map(means, results))
        row(*case, *map(cell, scores), won_back(scores[0], scores[1], scores[3]))


def picture(study):
    cases = {f'{model}\nblood cells': (model, 'cells 1') for model in DETECTORS}
    cases['segmentor\nstreets'] = SEGMENTORS[0], 'street 1'
    scores = {
        title: [means(study.start(*case, way)) for way in ('plain', 'rule', 'full')]
        for title, case in cases.items()
    }
    plot.draw(scores, study.out / 'merging.png')


def fewer_labels(study):
    ways = 'full', 'fewer', 'rule'
    pending = {m: [study.start(m, 'cells 2', way) for way in ways] for m in DETECTORS}
    heading('model', 'full labels', 'full labels on half the images', 'the rule')
    for model, results in pending.items():
        row(model, *(cell(means(result)) for result in results))


def apart(study):
    models, classes = (DETECTORS[0], DETECTORS[3]), (*splits.CELLS, 'kangaroo')
    pending = {
        m: [study.start(m, 'apart', way) for way in ('plain', 'rule')] for m in models
    }
    ways = "`absent='all'`", 'the rule'
    heading('model', *ways, f"on each class's own images: {ways[0]}", ways[1])
    for model, results in pending.items():
        tests = classes, [OWN_IMAGES + name for name in classes]
        row(model, *(cell(means(r, names)) for names in tests for r in results))


def new_class(study):
    split, models = splits.SPLITS['cells 2'], (DETECTORS[0], DETECTORS[3])
    before = {m: means(study.start(m, 'cells 2', 'only 0')) for m in models}
    ways = 'only 0', 'plain', 'rule'
    pending = {
        m: [study.start(m, 'cells 2', way, start='only 0') for way in ways]
        for m in models
    }
    old = (
        'old classes before',
        'after the old source alone',
        'a plain merge',
        'the rule',
    )
    heading('model', *old, 'the new class: a plain merge', 'the rule')
    for model, results in pending.items():
        after = [means(result, split.first) for result in results]
        after += [means(result, split.second) for result in results[1:]]
        row(model, *map(cell, [before[model], *after]))


def void(study):
    cases = [(SEGMENTORS[0], 'street 1'), (SEGMENTORS[0], 'street 2')]
    pending = {c: [study.start(*c, way) for way in ('void', 'rule')] for c in cases}
    heading('split', 'backgrounds ignored', 'the rule')
    for (_, split), results in pending.items():
        row(split, *(cell(means(result)) for result in results))


def batches(study):
    ways = 'rule', 'summed', 'mixed'
    pending = [study.start(SEGMENTORS[1], 'street 2', way) for way in ways]
    heading('sources in turn', 'summed in one step', 'mixed batches')
    row(*(cell(means(result)) for result in pending))


def main():
    tables = merges, picture, fewer_labels, void, apart, new_class, batches
    parts = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path, metavar='DATA')
    parser.add_argument(
        'weights', help="ResNet-18's, as safetensors with torchvision's names"
    )
    parser.add_argument(
        '--out',
        type=Path,
        default=Path('work_dirs/partial_labels'),
        help='keeps each result, so use another for other --iterations',
    )
    parser.add_argument('--only', nargs='+', choices=parts, default=parts)
    parser.add_argument('--iterations', type=int, default=300)
    parser.add_argument('--seeds', type=int, default=3)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    args = parser.parse_args()
    if not (args.out / 'results').exists():
        splits.write_all(args.data, args.out)
        (args.out / 'results').mkdir()
    score = partial(
        scores_of, out=args.out, weights=args.weights, steps=args.iterations
    )
    with multiprocessing.Pool(args.jobs) as pool:
        for name in args.only:
            parts[name](Study(pool, score, args.seeds, args.out))


if __name__ == '__main__':
    main()
