"""Run every test that needs a GPU, and print a table of the results."""

import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]


class Table:
    """A pytest plugin."""

    def __init__(self):
        self.rows = {}

    def pytest_runtest_logreport(self, report):
        if report.when == 'call' or not report.passed:
            self.rows[report.nodeid] = f'{report.outcome} | {report.duration:.1f}'


def main():
    table, count = Table(), torch.cuda.device_count()
    status = pytest.main(['-q', '-m', 'gpu', str(ROOT / 'tests')], plugins=[table])
    devices = f'{count} x {torch.cuda.get_device_name()}' if count else 'No GPU'
    print(f'\n{devices}, torch {torch.__version__}\n')
    print('| test | result | seconds |\n|---|---|---|')
    for name, cells in table.rows.items():
        print(f'| `{name.removeprefix("tests/")}` | {cells} |')
    if count == 1:
        print('\nWith one GPU, NCCL and FSDP ran on one rank. Two show more.')
    sys.exit(status if count else '\nNothing was tested, since torch finds no GPU.')


if __name__ == '__main__':
    main()
