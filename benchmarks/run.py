"""Measure mmext_omni against its peers, and print the table for the docs."""

import argparse
import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

from harness import isolated

CORE = (
    'memory',
    'overhead',
    'throughput',
    'balance',
    'moving',
    'resume',
    'large',
    'soak',
)
#: These need the toolboxes, and 'gpu' a GPU too.
OTHERS = 'toolboxes', 'start_up', 'check', 'partial_labels', 'predict', 'gpu'
BENCHMARKS = CORE + OTHERS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--only', nargs='+', choices=BENCHMARKS, default=CORE)
    parser.add_argument('--rounds', type=int, default=5)
    args = parser.parse_args()
    os.environ['PYTHONWARNINGS'] = 'ignore'
    warnings.simplefilter('ignore')
    print('| work | against | median (range) | target | |\n|---|---|---|---|---|')
    with tempfile.TemporaryDirectory() as jpegs:
        isolated(write_jpegs, jpegs)
        for name in sorted(args.only, key=BENCHMARKS.index):
            for row in importlib.import_module(name).run(args.rounds, jpegs):
                print(row, flush=True)


def write_jpegs(folder):
    importlib.import_module('workloads').write_jpegs(folder)


if __name__ == '__main__':
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    main()
