import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.logging import HistoryBuffer

from mmext_omni.compat.log_buffers import GrowingHistory
from tests.support.toys import by_epoch, source, train

VALUES = st.integers(-99, 99) | st.floats(-1e6, 1e6) | st.booleans()


@given(
    st.lists(st.tuples(VALUES, st.integers(1, 3)), min_size=1, max_size=200),
    st.integers(1, 150),
)
def test_it_holds_what_the_stock_buffer_holds(updates, limit):
    stock = HistoryBuffer(*zip(updates[0]), max_length=limit)
    ours = GrowingHistory(copy.deepcopy(stock))
    for update in updates[1:]:
        stock.update(*update)
        ours.update(*update)
        assert (ours.mean(3), ours.mean()) == (stock.mean(3), stock.mean())
    for twin in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        for mine, theirs in zip(twin.data, stock.data):
            assert (mine.dtype, mine.tolist()) == (theirs.dtype, theirs.tolist())
        for method in ('mean', 'min', 'max'):
            assert twin.statistics(method, 10) == stock.statistics(method, 10)


def test_an_update_does_not_copy_the_history():
    buffer = GrowingHistory(
        HistoryBuffer(np.ones(1000), np.ones(1000), max_length=1000)
    )
    buffer.update(2.0)
    before = buffer.data[0]
    buffer.update(3.0)
    assert np.shares_memory(before, buffer.data[0])


@pytest.mark.slow
def test_the_loops_use_it_and_stock_mmengine_reads_their_checkpoints():
    saver = dict(type='OmniCheckpointHook', interval=1)
    runner = train(by_epoch(1, sources=dict(web=source(4, 'web'))), checkpoint=saver)
    assert type(runner.message_hub.get_scalar('train/loss/web')) is GrowingHistory
    script = f"""
import sys, torch
sys.modules['mmext_omni'] = None
checkpoint = torch.load('{runner.work_dir}/epoch_1.pth', weights_only=False)
print(len(checkpoint['message_hub']['log_scalars']['train/loss/web'].data[0]))
"""
    assert subprocess.check_output([sys.executable, '-c', script]) == b'5\n'
