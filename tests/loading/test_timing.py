"""The user can tell for which source the trainer waits."""

import time

import pytest

from ..toys import Do, Rows, Stream, by_iter, loader, log_of, logged, source, train


class SlowRows(Rows):
    def __getitem__(self, row):
        time.sleep(0.03)
        return super().__getitem__(row)


class SlowStream(Stream):
    def __iter__(self):
        for sample in super().__iter__():
            time.sleep(0.03)
            yield sample


@pytest.mark.slow
@pytest.mark.parametrize(
    ('video', 'workers'), [(SlowRows(99), 0), (SlowRows(99), 1), (SlowStream(999), 0)]
)
def test_a_source_that_holds_training_back_is_named_once(video, workers):
    sources = dict(web=source(99, 'web'), video=dict(dataset=video))
    runner = train(by_iter(75, sources=sources), loader(num_workers=workers))
    assert log_of(runner).count('holds training back') == 1
    assert "Source 'video' holds training back" in log_of(runner)
    whose = 'its' if isinstance(video, Stream) else "train_dataloader's"
    assert f'Raise {whose} num_workers' in log_of(runner)
    assert 'load_time/web' in log_of(runner)
    assert logged(runner, 'load_time/video')[-1] >= 0.06
    assert logged(runner, 'load_time/web')[-1] < logged(runner, 'load_time/video')[-1]


@pytest.mark.slow
@pytest.mark.parametrize('why', ['all are as slow', 'the model is slower'])
def test_no_source_is_blamed_if(why):
    cfg = by_iter(35, sources=dict(video=dict(dataset=SlowRows(99))))
    if why == 'all are as slow':
        runner = train(cfg, dict(loader(), dataset=SlowRows(99)))
    else:
        pause = Do(after_train_iter=lambda _: time.sleep(0.08))
        runner = train(cfg, loader(num_workers=2), [pause])
    assert 'holds training back' not in log_of(runner)
