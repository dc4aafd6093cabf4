"""Compare six ways to use MNIST for the demo's digits, at equal numbers of samples.

For each way, the mix's setting and then the learning rate are chosen on the validation
split, with seeds of their own. Only that choice is scored on the test split.
"""

import argparse
import contextlib
import functools
import io
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.config import config as config_module
from mmengine.runner import Runner

# Formatting each run's config with yapf would take as long as its training.
config_module.FormatCode = lambda text, **options: (text, False)

ROOT = Path(__file__).resolve().parents[1]
STEPS, BATCH = 800, 20
LABELS_PER_CLASS = (2, 50)
TUNING_SEEDS = (100, 101, 102)
QUARTERS = {'1/4 target': 1, '1/2 target': 2, '3/4 target': 3}
DEFAULT_RATE, RATES = 3e-3, (1e-3, 3e-3, 1e-2, 3e-2)

#: For each config, its settings by name.
WAYS = dict(
    target_only={'': {}},
    concatenated={'': {}},
    ratio={
        f'{main}:{mnist}': {
            'train_cfg.mix.ratio': dict(main=main, mnist=mnist),
            'train_cfg.max_iters': STEPS * main // (main + mnist),
        }
        for main, mnist in ((1, 3), (1, 1), (3, 1))
    },
    weighted={
        name: {'train_cfg.mix.weights': dict(main=quarters, mnist=4 - quarters)}
        for name, quarters in QUARTERS.items()
    },
    joint={
        name: {
            'train_dataloader.batch_size': BATCH * quarters // 4,
            'train_cfg.sources.mnist.batch_size': BATCH * (4 - quarters) // 4,
        }
        for name, quarters in QUARTERS.items()
    },
    scheduled={
        f'last {name}': {
            'train_cfg.mix.schedule.points': [(1 - quarters / 4, dict(main=1, mnist=0))]
        }
        for name, quarters in QUARTERS.items()
    },
)


def digits_config(config, options, labels, seed, split):
    cfg = Config.fromfile(ROOT / 'configs' / 'demo' / f'{config}.py')
    cfg.merge_from_dict(options)
    cfg.randomness.seed = seed
    cfg.train_dataloader.drop_last = True
    target = cfg.train_dataloader.dataset
    target.get('datasets', [target])[0].update(labels_per_class=labels, draw=seed)
    cfg.test_dataloader.dataset.split = split
    return cfg


def train_and_test(cfg):
    """The run's one score, the samples that it passed through, and its Runner."""
    torch.set_num_threads(1)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks = dict(checkpoint=None)
    with (
        tempfile.TemporaryDirectory() as cfg.work_dir,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        runner = Runner.from_cfg(cfg)
        samples = []
        runner.model.trunk.register_forward_pre_hook(
            lambda _, args: samples.append(len(args[0]))
        )
        runner.train()
        passed = sum(samples)
        (score,) = runner.test().values()
        return score, passed, runner


def accuracy(config, options, rate, labels, seed, split):
    cfg = digits_config(config, options, labels, seed, split)
    cfg.optim_wrapper.optimizer.lr = rate
    score, samples, _ = train_and_test(cfg)
    if samples != STEPS * BATCH:
        raise RuntimeError(f'{config}, {options} trained on {samples} samples')
    return score


def study(pool, way, settings, labels, seeds):
    """The best of a config's `settings` and rates, and its test scores."""

    def scores(setting, rate, seeds, split):
        return pool.starmap(
            accuracy, [(way, settings[setting], rate, labels, s, split) for s in seeds]
        )

    @functools.cache
    def validated(setting, rate):
        mean = statistics.mean(scores(setting, rate, TUNING_SEEDS, 'val'))
        print(f'{way} at {labels}, {setting} lr {rate}: {mean:.1f}', file=sys.stderr)
        return mean

    setting = max(settings, key=lambda setting: validated(setting, DEFAULT_RATE))
    rate = max(RATES, key=lambda rate: validated(setting, rate))
    chosen = f'{setting}, lr {rate:g}'.lstrip(', ')
    return chosen, scores(setting, rate, range(seeds), 'test')


def spread(values, sign=''):
    return f'{statistics.mean(values):{sign}.1f} ± {statistics.stdev(values):.1f}'


def table(results, baselines):
    """A row for each way in `baselines`, which names the way that it is compared to."""
    lines = [
        '| config |'
        + ''.join(
            f' {n} labels per class | gain | setting |' for n in LABELS_PER_CLASS
        ),
        '|---|' + '---|---|---|' * len(LABELS_PER_CLASS),
    ]
    for way, baseline in baselines.items():
        cells = [way if ' ' in way else f'`{way}`']
        for labels in LABELS_PER_CLASS:
            setting, scores = results[way, labels]
            gains = [a - b for a, b in zip(scores, results[baseline, labels][1])]
            cells += [spread(scores), spread(gains, '+') if any(gains) else '', setting]
        lines.append(f'| {" | ".join(cells)} |')
    return '\n'.join(lines)


def plot(results, path):
    import seaborn as sns
    from matplotlib.figure import Figure

    with sns.axes_style('whitegrid'):
        figure = Figure(figsize=(9, 3.2), layout='constrained')
        for axes, labels in zip(figure.subplots(1, 2, sharey=True), LABELS_PER_CLASS):
            scores = {way: results[way, labels][1] for way in WAYS}
            for row, values in enumerate(scores.values()):
                axes.plot(
                    values, [row] * len(values), 'o', color='C0', alpha=0.3, mew=0
                )
                mean, spread = statistics.mean(values), statistics.stdev(values)
                axes.errorbar(
                    mean, row, xerr=spread, fmt='D', color='black', capsize=4, ms=4
                )
            axes.axvline(statistics.mean(scores['target_only']), color='grey', ls='--')
            axes.set_yticks(range(len(WAYS)), list(WAYS))
            axes.set(title=f'{labels} labels per class', xlabel='test accuracy (%)')
        axes.invert_yaxis()
        figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=10)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    parser.add_argument('--plot', type=Path, default=ROOT / 'docs/images/mixes.png')
    args = parser.parse_args()
    with multiprocessing.Pool(args.jobs) as pool:
        results = {
            (way, labels): study(pool, way, WAYS[way], labels, args.seeds)
            for labels in LABELS_PER_CLASS
            for way in WAYS
        }
    print(table(results, dict.fromkeys(WAYS, 'target_only')))
    plot(results, args.plot)


if __name__ == '__main__':
    sys.path.insert(0, str(ROOT))
    main()
