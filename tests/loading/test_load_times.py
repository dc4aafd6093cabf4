"""The user can tell for which source the trainer waits."""

import time

import pytest

from tests.support.toys import (
    Rows,
    Stream,
    by_iter,
    loader,
    log_of,
    logged,
    source,
    train,
)


class SlowRows(Rows):
    def __getitem__(self, row):
        time.sleep(0.03)
        return super().__getitem__(row)


class SlowStream(Stream):
    def __iter__(self):
        for sample in super().__iter__():
            time.sleep(0.03)
            yield sample


@pytest.mark.parametrize(
    ('video', 'workers'), [(SlowRows(99), 0), (SlowRows(99), 1), (SlowStream(999), 0)]
)
def test_the_log_has_each_sources_loading_time(video, workers):
    sources = dict(web=source(99, 'web'), video=dict(dataset=video))
    runner = train(by_iter(10, sources=sources), loader(num_workers=workers))
    assert 'load_time/web' in log_of(runner)
    assert logged(runner, 'load_time/video')[-1] >= 0.06  # two rows, each of 0.03
    assert logged(runner, 'load_time/web')[-1] < logged(runner, 'load_time/video')[-1]
