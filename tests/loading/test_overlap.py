"""A stream that is not split among its readers is refused."""

import pytest
from torch.utils.data import IterableDataset

from mmext_omni import ConfigError, worker_shard
from tests.support.processes import on_ranks
from tests.support.toys import by_iter, sample, train


class Unsplit(IterableDataset):
    def __iter__(self):
        return (sample('web', row, noisy=True) for row in range(100))


class Vouched(Unsplit):
    presharded = True


class SortedLabels(IterableDataset):
    """Readers that take turns all see the same labels."""

    def __iter__(self):
        index, count = worker_shard()
        return (sample('web', row // 8, True) for row in range(index, 100, count))


def run(stream, workers=0, **options):
    web = dict(dataset=stream, batch_size=4, num_workers=workers)
    return train(by_iter(options.pop('length', 8), sources=dict(web=web)), **options)


def test_workers_that_read_the_same_rows_are_refused():
    with pytest.raises(ConfigError, match="all workers read .* 'web'.* same rows"):
        run(Unsplit(), workers=2)


def on_each_rank():
    with pytest.raises(
        ConfigError, match="all ranks read the same rows of source 'web"
    ):
        run(Unsplit())
    return run(Vouched()).iter, run(SortedLabels()).iter


@pytest.mark.slow
def test_so_are_ranks_unless_only_their_labels_agree_or_the_user_vouches():
    assert on_ranks(on_each_rank) == [(8, 8)] * 2


def test_a_restart_is_checked_only_if_the_first_start_was_not():
    saver = dict(type='CheckpointHook', by_epoch=False, interval=3)
    for _ in range(2):
        with pytest.raises(ConfigError, match='all workers read'):
            run(Unsplit(), 2, length=20, checkpoint=saver, work_dir='a', resume=True)
    run(Vouched(), 2, checkpoint=saver, work_dir='b')
    assert run(Unsplit(), 2, length=20, resume=True, work_dir='b').iter == 20
