"""Preview every training config of the toolboxes, with none of them importable.

The folder comes from:
    pip install --no-deps --target FOLDER mmpretrain==1.2.0 mmdet==3.3.0 \\
        mmsegmentation==1.2.2 mmpose==1.3.2 mmaction2==1.2.0
"""

import argparse
import importlib.util
import multiprocessing
import sys
import warnings
from collections import Counter
from pathlib import Path

from mmengine.config import Config

TARGET = 0.97


def outcome(path):
    """'curve', 'not for training', or the error's message."""
    from mmext_omni import preview_schedule

    warnings.simplefilter('ignore')
    try:
        cfg = Config.fromfile(path, import_custom_modules=False)
        if not all(
            cfg.get(k)
            for k in ('model', 'train_cfg', 'train_dataloader', 'optim_wrapper')
        ):
            return path, 'not for training'
        preview_schedule(cfg, dataset_size=10_000, ngpus=8)
    except Exception as error:
        return path, f'{type(error).__name__}: {error}'.replace(f'{path.stem}: ', '')
    return path, 'curve'


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument('folder', type=Path)
    parser.add_argument('--jobs', type=int, help='processes; one per core by default')
    args = parser.parse_args()
    roots = sorted(args.folder.glob('*/.mim/configs'))
    if not roots or any(importlib.util.find_spec(root.parts[-3]) for root in roots):
        sys.exit('the folder must hold toolboxes, and none of them may be importable')
    paths = [
        p
        for root in roots
        for p in sorted(root.rglob('*.py'))
        if '_base_' not in p.parts
    ]
    counts = Counter()
    with multiprocessing.Pool(args.jobs) as pool:
        for path, result in pool.imap(outcome, paths, chunksize=8):
            if result not in ('curve', 'not for training'):
                print(f'{path.relative_to(args.folder)}: {result}', flush=True)
                result = 'error'
            counts[result] += 1
    total = counts['curve'] + counts['error']
    share = counts['curve'] / total
    print(f'{counts["curve"]} of {total} configs give a curve: {share:.1%}')
    sys.exit(share < TARGET)


if __name__ == '__main__':
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    main()
