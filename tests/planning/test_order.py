"""A sampler that the stock loop takes gives the same batches, by every route."""

import itertools
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.dist import get_dist_info
from mmengine.runner import Runner
from torch.utils.data import BatchSampler, DataLoader

from mmext_omni import OmniEvalHook, build_dataloader, eval_history
from tests.support.datasets import RowsByBatch
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    Do,
    Rows,
    by_epoch,
    by_iter,
    loader,
    log_of,
    make_runner,
    rows,
    seen,
    train,
)


class Few:
    """8 of the rows, others in each epoch."""

    def __init__(self, dataset=None, seed=None):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(range(10 * self.epoch, 10 * self.epoch + 8))


class WithFile(Few):
    def __init__(self, dataset=None, seed=None):
        super().__init__()
        self.file = Path(__file__).open()  # noqa: SIM115

    def __del__(self):
        self.file.close()


class WithGenerator(Few):
    def __init__(self, dataset=None, seed=None):
        super().__init__()
        self.lock, self.rows = threading.Lock(), (row for row in itertools.count())

    def __iter__(self):
        return itertools.islice(self.rows, 8)


class WithOwnDice(Few):
    def __init__(self, dataset=None, seed=None):
        super().__init__()
        self.dice = random.Random(0)

    def __iter__(self):
        return iter(self.dice.sample(range(100), 8))


class Endless(Few):
    def __iter__(self):
        return (row % 100 for row in itertools.count())


class Arrays(BatchSampler):
    def __iter__(self):
        return map(np.array, super().__iter__())


class OneBuffer(BatchSampler):
    def __iter__(self):
        buffer = []
        for buffer[:] in super().__iter__():
            yield buffer


class MoreThanItSays(BatchSampler):
    def __len__(self):
        return super().__len__() - 1


class FewerThanItSays(BatchSampler):
    def __len__(self):
        return super().__len__() + 1


KINDS = [(kind, BatchSampler) for kind in (WithFile, WithGenerator, WithOwnDice)]
KINDS += [(Few, kind) for kind in (Arrays, OneBuffer, MoreThanItSays, FewerThanItSays)]


def as_dict(sampler, batcher):
    batch_sampler = dict(type=batcher, drop_last=False)
    return loader(100, sampler=dict(type=sampler), batch_sampler=batch_sampler)


def as_plain(sampler, batcher):
    return Runner.build_dataloader(as_dict(sampler, batcher), seed=0)


def as_built(sampler, batcher, **options):
    batches = batcher(sampler(), 2, False)
    return build_dataloader(
        Rows(100), 2, batch_sampler=batches, collate_fn=default_collate, **options
    )


def batches_of(runner, *source):
    return [step.rows for step in seen(runner, *source)]


@pytest.mark.parametrize(('sampler', 'batcher'), KINDS)
def test_every_route_gives_the_stock_loops_batches(sampler, batcher):
    kind, stock = (sampler, batcher), dict(by_epoch=True, max_epochs=3)
    expected = batches_of(train(stock, as_dict(*kind)))
    assert len(expected) == 12
    for make in (as_dict, as_plain, as_built):
        assert batches_of(train(by_iter(12), make(*kind))) == expected
    for web in (as_dict(*kind), lambda: as_plain(*kind), lambda: as_built(*kind)):
        assert batches_of(train(by_iter(12, sources=dict(web=web))), 'web') == expected
    assert batches_of(train(stock, as_built(*kind, num_workers=1))) == expected

    hook = OmniEvalHook(as_dict(*kind), dict(type=RowsByBatch))
    (record,) = eval_history(train(by_epoch(1), hooks=[hook]))
    assert record['metrics']['rows'] == sorted(itertools.chain(*expected[:4]))


@pytest.mark.parametrize('make', [as_dict, as_plain, as_built])
def test_a_finite_sampler_that_holds_a_file_has_its_own_length(make):
    looked = []
    look = Do(after_train_epoch=lambda runner: looked.extend(runner.train_dataloader))
    runner = train(by_epoch(2), make(WithFile, BatchSampler), [look])
    assert (len(runner.train_dataloader), runner.iter, len(looked)) == (4, 8, 8)
    assert rows(runner) == [*range(8), *range(10, 18)]


@pytest.mark.parametrize('make', [as_dict, as_plain, as_built])
def test_an_endless_sampler_runs_on(make):
    runner = train(by_iter(60), make(Endless, BatchSampler))
    assert rows(runner) == [*range(100), *range(20)]
    assert 'does not yield' not in log_of(runner)


@pytest.mark.parametrize(
    'kind', [(WithFile, BatchSampler), (Endless, Arrays), *KINDS[-2:]]
)
def test_it_resumes_exactly(kind):
    assert_resumes_exactly(by_iter(11), as_dict(*kind))


class LikeInfinite(Few):
    def __len__(self):
        return 100

    def __iter__(self):
        return (row % 100 for row in itertools.count(*get_dist_info()))


def epoch_length():
    return len(train(by_epoch(1), as_dict(LikeInfinite, BatchSampler)).train_dataloader)


@pytest.mark.slow
def test_an_endless_sampler_that_counts_all_ranks_rows_makes_one_pass_of_them():
    assert on_ranks(epoch_length) == [25, 25]


class Unsteady(Few):
    def __iter__(self):
        return iter(range([8, 6, 10][self.epoch]))


def test_a_later_epoch_of_another_length_is_cut_or_padded_with_a_warning():
    runner = train(by_epoch(3), as_dict(Unsteady, BatchSampler))
    assert rows(runner) == [*range(8), *range(6), 0, 1, *range(8)]
    assert 'This pass is cut or padded' in log_of(runner)


class Frames(Rows):
    def __getitem__(self, index):
        return super().__getitem__(sum(index))


@pytest.mark.parametrize('form', [tuple, list, torch.tensor])
def test_an_index_need_not_be_a_number(form):
    def frames():
        sampler = [form([10 * video, 1]) for video in range(4)]
        return DataLoader(Frames(40), 2, sampler=sampler, collate_fn=default_collate)

    runner = train(
        by_epoch(1), frames(), [OmniEvalHook(frames(), dict(type=RowsByBatch))]
    )
    assert rows(runner) == eval_history(runner)[0]['metrics']['rows'] == [1, 11, 21, 31]


class Growing(Few):
    def __len__(self):
        return 4 + 2 * max(self.epoch - 1, 0)

    def __iter__(self):
        return iter(range(len(self)))


def test_a_sampler_that_says_it_grows_runs_on_as_in_the_stock_loop():
    whole = assert_resumes_exactly(by_iter(11), as_dict(Growing, BatchSampler))
    assert (
        rows(whole) == [*range(4), *range(4), *range(6), *range(8)][: len(rows(whole))]
    )
    assert rows(whole)[8:14] == list(range(6))


@pytest.mark.parametrize('length', [8, 140, 2**62])
@pytest.mark.parametrize('make', [as_dict, as_plain])
def test_an_endless_samplers_pass_is_the_rows_whatever_its_length(length, make):
    kind = type('Long', (Endless,), dict(__len__=lambda self: length))
    assert len(make_runner(by_epoch(), make(kind, BatchSampler)).train_dataloader) == 50


def test_an_endless_sampler_is_scored_on_as_many_rows_as_it_says():
    hook = OmniEvalHook(as_dict(Endless, BatchSampler), dict(type=RowsByBatch))
    (record,) = eval_history(train(by_epoch(1), hooks=[hook]))
    assert record['metrics']['rows'] == list(range(8))
