"""`compute_loss` with a loss that calls a collective, on unequal portions."""

import pytest
import torch
from mmengine.dist import all_reduce
from mmengine.registry import MODELS

from tests.support.processes import on_ranks
from tests.support.toys import Net, make_runner, validation


@MODELS.register_module()
class Collective(Net):
    def forward(self, rows, mode, **others):
        if mode != 'loss':
            return super().forward(rows=rows, mode=mode, **others)
        all_reduce(torch.ones(1))
        return dict(loss=(10.0**rows).mean())


def validate(size):
    val = validation(size, dict(type='OmniValLoop', compute_loss=True))
    return make_runner(None, model=dict(type='Collective'), **val).val()


@pytest.mark.slow
@pytest.mark.parametrize(('size', 'ranks'), [(5, 2), (1, 2), (7, 3)])
def test_it_finishes_and_each_sample_counts_once(size, ranks):
    for metrics in on_ranks(validate, size, world_size=ranks):
        assert metrics['count'] == size
        assert metrics['loss'] * size == pytest.approx(int('1' * size), rel=2e-7)
