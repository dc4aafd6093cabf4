"""Files that users stored with a release must open whole in every later one.

Never write a fixture again. A new format version adds a folder beside the old ones.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from mmext_omni import eval_history
from mmext_omni.state.format import FORMAT_VERSION
from tests.support.toys import (
    FIXTURES,
    by_epoch,
    loader,
    seen,
    source,
    train,
    validation,
    weights,
)


def run(**options):
    """The run that wrote the fixtures, at iteration 9 of 16."""
    sources = dict(
        web=source(
            7, 'web', sampler=dict(type='OmniSampler'), broken=[2], max_bad_samples=1
        ),
        pairs=source(
            6,
            'pairs',
            sampler=dict(type='MPerClassSampler', m_per_class=2, labels='aabbcc'),
        ),
    )
    return train(
        by_epoch(
            4,
            epoch_length=4,
            sources=sources,
            mix=dict(type='WeightedMix', order='even', hold=2),
        ),
        loader(6),
        [
            dict(type='OmniEvalHook', initial=True),
            dict(type='EarlyStoppingHook', monitor='count', rule='less', patience=4),
        ],
        dict(type='OmniCheckpointHook', by_epoch=False, interval=9),
        param_scheduler=dict(type='CosineAnnealingLR', convert_to_iter_based=True),
        seed=None,
        **validation(),
        **options,
    )


@pytest.mark.parametrize('version', range(1, FORMAT_VERSION + 1))
def test_a_stored_run_goes_on_as_it_did(version):
    stored = shutil.copytree(FIXTURES / f'format_{version}', 'stored')
    expected = json.loads(Path(stored, 'expected.json').read_text())
    history = [
        json.loads(line)
        for line in Path(stored, 'eval_history.jsonl').read_text().splitlines()
    ]

    runner = run(work_dir=stored, resume=True, load_from=f'{stored}/iter_9.pth')
    assert [[step.source, step.rows] for step in seen(runner)] == expected['batches']
    torch.testing.assert_close(
        weights(runner), expected['weights'], rtol=1e-4, atol=1e-6
    )
    assert eval_history(runner)[:3] == history[:3]
    assert [record['iter'] for record in eval_history(runner)] == [0, 4, 8, 12, 16]
    assert 'Changed since' not in Path(runner.logger.log_file).read_text()
