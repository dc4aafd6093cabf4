"""Measure `separate_norm` on the demo's digits, with the method of compare_mixes.py.

The demo's MNIST is made to look like its digits. Inverted, it does not.
"""

import argparse
import multiprocessing
import sys

from compare_mixes import LABELS_PER_CLASS, ROOT, study, table
from mmengine.config import Config
from mmengine.registry import TRANSFORMS

MODEL = dict(type='DigitClassifier', norm=True)


@TRANSFORMS.register_module()
class Invert:
    def __call__(self, results):
        return dict(results, img=1 - results['img'])


def options(inverted, separate):
    *steps, pack = Config.fromfile(ROOT / 'configs/demo/weighted.py').train_pipeline
    model = dict(_delete_=True, type='OmniModel', tasks=dict(main=MODEL))
    return {
        'model': dict(model, separate_norm=['mnist'] * separate),
        'train_cfg.mix.weights': dict(main=1, mnist=1),
        'train_cfg.sources.mnist.dataset.pipeline': [
            *steps,
            *[dict(type='Invert')] * inverted,
            pack,
        ],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=10)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    args = parser.parse_args()
    ways, baselines = {}, {}
    for inverted, data in enumerate(['MNIST', 'inverted MNIST']):
        for separate, kind in enumerate(['shared statistics', '`separate_norm`']):
            ways[f'{data}, {kind}'] = {'': options(inverted, separate)}
            baselines[f'{data}, {kind}'] = f'{data}, shared statistics'
    with multiprocessing.Pool(args.jobs) as pool:
        results = {
            (way, labels): study(pool, 'weighted', settings, labels, args.seeds)
            for labels in LABELS_PER_CLASS
            for way, settings in ways.items()
        }
    print(table(results, baselines))


if __name__ == '__main__':
    sys.path.insert(0, str(ROOT))
    main()
