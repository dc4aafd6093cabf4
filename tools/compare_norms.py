"""Measure `separate_norm` on the demo's digits, with the method of compare_mixes.py.

The demo's MNIST is made to look like its digits. Faint or inverted, it does not.
"""

import argparse
import multiprocessing
import sys

from compare_mixes import LABELS_PER_CLASS, ROOT, study, table
from mmengine.config import Config
from mmengine.registry import TRANSFORMS

MODEL = dict(type='DigitClassifier', norm=True)
#: The factor and the offset for MNIST's pixels, which run from 0 to 1.
LOOKS = {'MNIST': (1, 0), 'faint MNIST': (0.25, 0.5), 'inverted MNIST': (-1, 1)}


@TRANSFORMS.register_module()
class Relight:
    def __init__(self, look):
        self.factor, self.offset = LOOKS[look]

    def __call__(self, results):
        return dict(results, img=results['img'] * self.factor + self.offset)


def options(look, separate):
    *steps, pack = Config.fromfile(ROOT / 'configs/demo/weighted.py').train_pipeline
    model = dict(_delete_=True, type='OmniModel', tasks=dict(main=MODEL))
    pipeline = [*steps, dict(type='Relight', look=look), pack]
    return {
        'model': dict(model, separate_norm=['mnist'] * separate),
        'train_cfg.mix.weights': dict(main=1, mnist=1),
        'train_cfg.sources.mnist.dataset.pipeline': pipeline,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=10)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    args = parser.parse_args()
    ways, baselines = {}, {}
    for data in LOOKS:
        for separate, kind in enumerate(['shared statistics', '`separate_norm`']):
            ways[f'{data}, {kind}'] = {'': options(data, separate)}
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
