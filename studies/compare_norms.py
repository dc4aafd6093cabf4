"""Measure whose BatchNorm statistics to keep, with the method of compare_mixes.py.

The demo's MNIST is made to look like its digits. Faint or inverted, it does not.
"""

import argparse
import itertools
import multiprocessing
import sys

from compare_mixes import LABELS_PER_CLASS, ROOT, spread, study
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


#: The model and the loop's `norm_statistics` of each way.
WAYS = {
    'all': (MODEL, 'all'),
    'default': (MODEL, None),
    'separate_norm': (
        dict(type='OmniModel', tasks=dict(main=MODEL), separate_norm=['mnist']),
        None,
    ),
}


def options(look, model, norm_statistics):
    *steps, pack = Config.fromfile(ROOT / 'configs/demo/weighted.py').train_pipeline
    pipeline = [*steps, dict(type='Relight', look=look), pack]
    return {
        'model': dict(model, _delete_=True),
        'train_cfg.norm_statistics': norm_statistics,
        'train_cfg.mix.weights': dict(main=1, mnist=1),
        'train_cfg.sources.mnist.dataset.pipeline': pipeline,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--seeds', type=int, default=10)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    parser.add_argument('--ways', nargs='+', choices=WAYS, default=WAYS)
    args = parser.parse_args()
    print(f'| other source | labels per class | {" | ".join(args.ways)} |')
    with multiprocessing.Pool(args.jobs) as pool:
        for look, labels in itertools.product(LOOKS, LABELS_PER_CLASS):
            cells = []
            for way in args.ways:
                settings = {'': options(look, *WAYS[way])}
                rate, scores = study(pool, 'weighted', settings, labels, args.seeds)
                cells.append(f'{spread(scores)} ({rate})')
            print(f'| {look} | {labels} | {" | ".join(cells)} |', flush=True)


if __name__ == '__main__':
    sys.path.insert(0, str(ROOT))
    main()
