"""Runs rivals in turn, each in a process of its own, and reports their ratios."""

import multiprocessing
import os
import statistics
import sys
import tempfile
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    against: str
    result: str
    target: str = ''
    met: object = None

    def __str__(self):
        verdict = {True: 'met', False: '**missed**', None: ''}[self.met]
        return f'| {" | ".join([*self[:4], verdict])} |'


def _child(connection, function, args):
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, 'w') as sys.stdout:
        os.chdir(folder)
        connection.send(function(*args))


def isolated(function, *args, start_method='fork'):
    """``function(*args)`` in a new process and folder, with its log silenced."""
    context = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(sender, function, args))
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def interleave(rounds, start_method='fork', **rivals):
    """Each rival's results over ``rounds``. A rival is (function, *args)."""
    results = {name: [] for name in rivals}
    for number in range(rounds):
        for name in list(rivals)[:: -1 if number % 2 else 1]:
            results[name].append(isolated(*rivals[name], start_method=start_method))
    return results


def spread(values, unit):
    digits = 0 if statistics.median(values) >= 100 else 2
    low, middle, high = (
        f'{f(values):,.{digits}f}' for f in (min, statistics.median, max)
    )
    return f'{middle}{unit} ({low} to {high})'


def ratio_row(work, against, ours, theirs, unit, at_most=None, at_least=None):
    """The median and range of the ratio within each round, and both medians."""
    ratios = [a / b for a, b in zip(ours, theirs)]
    ratio = statistics.median(ratios)
    middles = map(statistics.median, (ours, theirs))
    medians = ' against '.join(f'{float(f"{x:.4g}"):,g}' for x in middles)
    target, met = '', None
    if at_most is not None:
        target, met = f'at most {at_most:g}x', ratio <= at_most
    if at_least is not None:
        target, met = f'at least {at_least:g}x', ratio >= at_least
    return Row(work, against, f'{spread(ratios, "x")}; {medians} {unit}', target, met)
