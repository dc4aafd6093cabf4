import json
from pathlib import Path

import numpy as np
import pytest

from mmext_omni import eval_history
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import (
    MeanError,
    at_iter,
    by_epoch,
    by_iter,
    make_runner,
    source,
    train,
    validation,
)

WEB = dict(type='OmniEvalHook', dataloader=source(3, 'web'), name='web', initial=True)


def lines(runner):
    text = Path(runner.work_dir, 'eval_history.jsonl').read_text()
    return [json.loads(line) for line in text.splitlines()]


def test_it_includes_the_stock_validation_and_is_also_a_file():
    runner = train(by_epoch(2), **validation())
    assert [
        (r['epoch'], r['iter'], r['metrics']['count']) for r in eval_history(runner)
    ] == [(1, 5, 5), (2, 10, 5)]
    assert lines(runner) == eval_history(runner)
    assert eval_history(make_runner(by_epoch())) == []


@pytest.mark.parametrize('priority', ['LOW', 'LOWEST'])
@pytest.mark.parametrize(
    ('loop', 'saver', 'hook'),
    [
        (by_epoch(3), dict(), dict(interval=2)),
        (by_epoch(3), dict(by_epoch=True), dict()),
        (by_epoch(2), dict(), dict(interval=2, by_epoch=False)),
        (by_iter(7, val_interval=3), dict(), dict(interval=2, weights='both')),
    ],
)
@pytest.mark.slow
def test_no_gap_and_no_double_from_any_checkpoint(loop, saver, hook, priority):
    assert_resumes_exactly(
        loop, saver=saver, make_hooks=lambda: [dict(WEB, priority=priority, **hook)]
    )


@pytest.mark.parametrize('loop', [by_epoch(3), dict(by_epoch=True, max_epochs=3)])
def test_the_file_is_rewound_to_the_checkpoint(loop):
    def run(**options):
        saver = dict(type='CheckpointHook', interval=1)
        return train(
            loop,
            hooks=[dict(WEB, evaluator=dict(type='MeanError'))],
            checkpoint=saver,
            work_dir='run',
            **options,
        )

    run()
    resumed = run(resume=True, load_from='run/epoch_1.pth')
    assert [record['iter'] for record in lines(resumed)] == [0, 5, 10, 15]
    assert not list(Path('run').glob('*.before_*'))


def test_a_fresh_run_sets_the_old_file_aside():
    first = lines(train(by_epoch(2), work_dir='run', **validation()))
    assert len(lines(train(by_epoch(1), work_dir='run', **validation()))) == 1
    (old,) = Path('run').glob('eval_history.before_*.jsonl')
    assert [json.loads(line) for line in old.read_text().splitlines()] == first


class Odd(MeanError):
    def compute_metrics(self, results):
        return dict(matrix=np.eye(2), broken=float('nan'), exact=np.float32(0.5))


def test_the_file_is_strict_json_whatever_the_metrics_are():
    runner = train(by_epoch(1), **dict(validation(), val_evaluator=dict(type=Odd)))
    assert lines(runner)[0]['metrics'] == dict(
        matrix=[[1, 0], [0, 1]], broken=None, exact=0.5
    )


@pytest.mark.parametrize('priority', ['LOW', 'LOWEST'])
@pytest.mark.parametrize('loop', [by_epoch(3), dict(by_epoch=True, max_epochs=3)])
def test_the_validation_after_a_checkpoint_is_kept_once(loop, priority):
    def run(**options):
        saver = dict(type='CheckpointHook', interval=1)
        hooks = [dict(WEB, priority=priority)]
        runner = train(
            loop, None, hooks, saver, work_dir='run', **validation(), **options
        )
        return [(record['iter'], list(record['metrics'])) for record in lines(runner)]

    assert run() == run(resume=True, load_from='run/epoch_1.pth')


@pytest.mark.parametrize(
    ('damage', 'is_set_aside'),
    [
        (lambda text: text.replace('\n', '\n\n'), False),
        (lambda text: '\ufeff' + text.replace('\n', '\r\n'), False),
        (lambda text: text[:-9], True),
        (lambda text: text[9:], True),
        (lambda text: text + '7\n\0\0\n', True),
    ],
)
def test_a_damaged_file_does_not_stop_a_resume(damage, is_set_aside):
    options = dict(validation(), checkpoint=dict(type='CheckpointHook', interval=1))
    whole = lines(train(by_epoch(3), work_dir='run', **options))
    path = Path('run/eval_history.jsonl')
    path.write_bytes(damage(path.read_text()).encode())
    options.update(resume=True, load_from='run/epoch_2.pth')
    assert lines(train(by_epoch(3), work_dir='run', **options)) == whole
    assert bool(list(Path('run').glob('*.before_*'))) == is_set_aside


def test_a_validation_appends_its_line_and_rewrites_no_other():
    def mark(runner):
        path = Path(runner.work_dir, 'eval_history.jsonl')
        path.write_text(path.read_text().replace('count', 'marked'))

    runner = train(by_epoch(3), hooks=[at_iter(7, mark)], **validation())
    assert ['marked' in one['metrics'] for one in lines(runner)] == [True, False, False]
