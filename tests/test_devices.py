"""What a GPU changes. Where they can, these also run on gloo, which tests the tests."""

import os
import signal
from pathlib import Path

import pytest
import torch
from mmengine.dist import get_world_size
from mmengine.structures import BaseDataElement, InstanceData

from mmext_omni import build_dataloader, eval_history
from tests.support.processes import Ranks, on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toy_tasks import headed, omni, two_sources
from tests.support.toys import (
    Do,
    at_iter,
    loader,
    needs_gpu,
    net,
    train,
    validation,
    weights,
)

pytestmark = pytest.mark.slow


@pytest.fixture(params=['gloo', pytest.param('nccl', marks=needs_gpu)])
def ranks(request):
    count = 2 if request.param == 'gloo' else min(torch.cuda.device_count(), 2)
    return dict(world_size=count, backend=request.param)


def resume(mix):
    cfg = two_sources(8, val_interval=4, mix=dict(type=mix))
    return weights(assert_resumes_exactly(cfg, accumulate=2))


@pytest.mark.parametrize('mix', ['RatioMix', 'AutoMix'])
def test_ranks_agree_and_resume_exactly_with_dropout(ranks, mix):
    first, *others = on_ranks(resume, mix, **ranks)
    assert all(other == first for other in others)


def steer_and_score():
    steer = Do(after_val=lambda runner: runner.train_loop.set_weights([0, 1]))
    cfg = two_sources(8, val_interval=4, mix=dict(type='WeightedMix', weights=[1, 0]))
    val_cfg = dict(type='OmniValLoop', collect_device='gpu', compute_loss=True)
    runner = train(cfg, hooks=[steer], **validation(7, val_cfg))
    assert [step.source for step in net(runner).seen] == ['main'] * 4 + ['web'] * 4
    metrics = eval_history(runner)[-1]['metrics']
    assert metrics['count'] == 7 and metrics['loss'] == pytest.approx(metrics['error'])


def test_set_weights_and_scores_through_the_process_group(ranks):
    on_ranks(steer_and_score, **ranks)


def stop_last_rank():
    def notice(runner):
        if runner.rank == get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    saver = dict(type='OmniCheckpointHook', by_epoch=False, background=True)
    train(two_sources(100), None, [at_iter(3, notice)], saver, work_dir='run')


def test_a_signal_saves_and_stops(ranks):
    assert set(Ranks(stop_last_rank, **ranks).exit_codes()) == {75}
    assert Path(Path('run/last_checkpoint').read_text()).is_file()


def under_syncbn():
    model = omni(headed(norm='SyncBN'), web=headed(3, norm='SyncBN'))
    runner = train(two_sources(), loader(8), model=dict(model, separate_norm=['web']))
    assert net(runner).backbone.norm.num_batches_tracked == 4
    return weights(runner)


@needs_gpu
def test_separate_statistics_under_syncbn():
    count = min(torch.cuda.device_count(), 2)
    first, *others = on_ranks(under_syncbn, world_size=count, backend='nccl')
    assert all(other == first for other in others)


@needs_gpu
@pytest.mark.parametrize('workers', [0, 1])
def test_memory_is_pinned_inside_data_samples(workers):
    row = BaseDataElement(boxes=InstanceData(bboxes=torch.ones(2, 4)))
    ((sample,),) = build_dataloader([row], 1, workers, pin_memory=True)
    assert sample.boxes.bboxes.is_pinned()
