"""A set may be a stream with no length, and each of its rows counts once."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from mmengine.dataset import default_collate
from mmengine.dist import get_rank
from torch.utils.data import DataLoader, IterableDataset

from mmext_omni import (
    ConfigError,
    OmniEvalHook,
    build_dataloader,
    eval_history,
    worker_shard,
)
from tests.support.processes import on_ranks
from tests.support.toys import (
    MeanError,
    Rows,
    by_epoch,
    loader,
    make_runner,
    net,
    train,
    validation,
)

ROWS = Rows(11, 'val', noisy=False)


class Sliced(IterableDataset):
    def __iter__(self):
        index, count = worker_shard()
        return map(ROWS.__getitem__, range(index, len(ROWS), count))


class Unequal(IterableDataset):
    def __init__(self, cut):
        self.cut = cut

    def __iter__(self):
        own = range(self.cut, len(ROWS)) if get_rank() else range(self.cut)
        return map(ROWS.__getitem__, own)


class Unsliced(IterableDataset):
    def __iter__(self):
        return (dict(ROWS[row], pids=0) for row in range(len(ROWS)))


def settings(stream, loop=(), **options):
    sets = dict(web=dict(dataloader=dict(dataset=stream, **options)))
    return validation(len(ROWS), dict(loop, type='OmniValLoop', sources=sets))


def scores(stream, **options):
    loop = dict(compute_loss=True)
    runner = train(by_epoch(2), **settings(stream, loop, **options))
    return [record['metrics'] for record in eval_history(runner)]


def assert_scored_as_the_list_is(history):
    assert len(history) == 2
    for metrics in history:
        assert metrics['web/count'] == len(ROWS)
        assert metrics['web/error'] == pytest.approx(metrics['error'])
        assert metrics['web/loss'] == pytest.approx(metrics['loss'])


@pytest.mark.parametrize(
    'options',
    [dict(drop_last=True), dict(num_workers=2, persistent_workers=True)],
)
def test_in_one_process(options):
    assert_scored_as_the_list_is(scores(Sliced(), **options))


@pytest.mark.slow
@pytest.mark.parametrize('stream', [Sliced(), Unequal(2), Unequal(0), Unequal(11)])
def test_on_ranks_with_unequal_shares(stream):
    for history in on_ranks(scores, stream):
        assert_scored_as_the_list_is(history)


class Batches(IterableDataset):
    def __iter__(self):
        for first in range(0, len(ROWS), 4):
            own = range(first, min(first + 4, len(ROWS)))
            yield default_collate([ROWS[row] for row in own])


def test_one_that_batches_itself():
    assert_scored_as_the_list_is(scores(Batches(), batch_size=None))


def test_as_the_main_set_and_in_the_hook():
    data = dict(loader(), dataset=Sliced(), sampler=None)
    runner = train(
        by_epoch(1),
        hooks=[dict(type='OmniEvalHook', name='hook', dataloader=data)],
        **dict(validation(val_cfg=dict(type='OmniValLoop')), val_dataloader=data),
    )
    metrics = {k: v for one in eval_history(runner) for k, v in one['metrics'].items()}
    assert metrics['count'] == metrics['hook/count'] == len(ROWS)


@pytest.mark.parametrize('make', [DataLoader, build_dataloader])
def test_a_ready_loaders_drop_last_is_ignored(make):
    ready = make(Sliced(), 4, drop_last=True, collate_fn=default_collate)
    runner = train(by_epoch(1), hooks=[OmniEvalHook(ready, MeanError())])
    assert eval_history(runner)[0]['metrics']['count'] == len(ROWS)


@dataclass
class Boxed:
    content: object


class OpaqueRows(Sliced):
    def __iter__(self):
        return (Boxed(SimpleNamespace(row=one['rows'])) for one in super().__iter__())


def test_slices_are_told_apart_whatever_their_samples_are():
    options = dict(num_workers=2, collate_fn=list)
    runner = make_runner(None, **settings(OpaqueRows(), **options))
    batches = runner.val_loop.sets[1].shard
    assert sorted(one.content.row for b in batches for one in b) == list(range(11))


class Shuffled(Unsliced):
    def __iter__(self):
        return iter(random.sample(list(super().__iter__()), len(ROWS)))


def refusal(stream, **options):
    runner = make_runner(by_epoch(), **settings(stream, **options))
    with pytest.raises(ConfigError, match="set 'web'") as caught:
        runner.train()
    assert net(runner).seen == []
    return str(caught.value)


@pytest.mark.parametrize('stream', [Unsliced(), Shuffled()])
def test_workers_that_all_read_everything_are_refused(stream):
    assert 'its workers all start with the same' in refusal(stream, num_workers=2)


@pytest.mark.slow
def test_ranks_that_all_read_everything_are_refused():
    for message in on_ranks(refusal, Unsliced()):
        assert 'its ranks all start with the same' in message


class ReadOnce(IterableDataset):
    row = 0

    def __iter__(self):
        while self.row < len(ROWS):
            self.row += 1
            yield ROWS[self.row - 1]


def test_one_that_does_not_start_again_is_refused():
    assert 'must start again at each iter' in refusal(ReadOnce())


class ShufflesItself(Unsliced):
    def __iter__(self):
        rows = list(super().__iter__())
        return iter(random.SystemRandom().sample(rows, len(rows)))


def test_one_that_only_shuffles_is_scored_whole():
    runner = make_runner(None, **settings(ShufflesItself()))
    assert runner.val()['web/count'] == len(ROWS)


class Sized(Unsliced):
    def __len__(self):
        return len(ROWS)


def test_a_length_does_not_excuse_workers_that_read_everything():
    assert 'its workers all start with the same' in refusal(Sized(), num_workers=2)
