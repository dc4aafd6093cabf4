"""Every feature, on a device that is not the CPU, gives the CPU's results."""

import mmengine.device.utils
import pytest
import torch

from mmext_omni import eval_history
from mmext_omni.utils import tensors
from mmext_omni.utils.patching import overriding
from tests.support import stand_in
from tests.support.datasets import Table
from tests.support.processes import on_ranks
from tests.support.toy_classes import letters
from tests.support.toy_detector import Spotter
from tests.support.toy_tasks import both_sets, headed, omni, two_sources
from tests.support.toys import by_iter, net, sgd, source, train

pytestmark = stand_in.needs_stand_in
EMA = dict(type='EMAHook', momentum=0.5)
SAVER = dict(type='OmniCheckpointHook', by_epoch=False, interval=3)
#: So that a prefetch copies the toys' inputs, and leaves their labels on the CPU.
LARGE_BYTES = 20


def mixed(mix, **options):
    loop = two_sources(6, dict(loss_weight=0.5), val_interval=3, mix=mix, **options)
    return dict(train_cfg=loop, model=headed(), **both_sets(compute_loss=True))


def partly_labelled(**loop):
    cfg = by_iter(6, sources=dict(web=letters('cd')), classes='union', **loop)
    model = dict(type=Spotter, head=dict(num_classes=4))
    return dict(train_cfg=cfg, main=letters('ab'), model=model)


def with_tasks(**options):
    return dict(mixed(None), model=omni(web=headed(3, gain=2), **options))


def with_a_hook():
    own = dict(name='own', dataloader=source(5, 'own', noisy=False))
    return dict(mixed(None), hooks=[EMA, dict(own, type='OmniEvalHook', interval=2)])


FEATURES = {
    'ratio': lambda: mixed(dict(type='RatioMix', ratio=[2, 1])),
    'weights, prefetched': lambda: mixed(
        dict(type='WeightedMix'), device_prefetch=True
    ),
    'summed': lambda: mixed(dict(type='JointMix', combine='sum')),
    'AutoMix': lambda: mixed(dict(type='AutoMix', interval=2)),
    'accumulation': lambda: dict(mixed(None), optim_wrapper=sgd(accumulative_counts=4)),
    'background saves': lambda: dict(
        mixed(None), checkpoint=dict(SAVER, background=True)
    ),
    'an evaluation hook': with_a_hook,
    'tasks': with_tasks,
    'tasks with separate norms': lambda: with_tasks(separate_norm=['web']),
    'partial labels': partly_labelled,
    'partial labels in mixed batches': lambda: partly_labelled(
        mix=dict(type='JointMix', combine='concat')
    ),
    'a stream': lambda: dict(
        train_cfg=by_iter(6, sources=dict(web=dict(dataset=Table())))
    ),
}


def results_of(runner):
    state = {key: value.cpu() for key, value in net(runner).state_dict().items()}
    return state, [record['metrics'] for record in eval_history(runner)]


def run_on_both(feature):
    def run(work_dir, **options):
        settings = {'checkpoint': SAVER, 'hooks': [EMA], **FEATURES[feature]()}
        return train(**settings, work_dir=work_dir, **options)

    tensors._LARGE_BYTES = LARGE_BYTES
    stand_in.plug_in()  # before the first backward pass, which counts the devices
    with overriding(mmengine.device.utils, DEVICE='cpu'):
        on_cpu = results_of(run('cpu'))
    whole = run('far')
    assert {p.device.type for p in whole.model.parameters()} == {'far'}
    torch.testing.assert_close(results_of(whole), on_cpu)
    for origin in ('far', 'cpu'):
        resumed = run(f'from_{origin}', resume=True, load_from=f'{origin}/iter_3.pth')
        exactly = dict(rtol=0, atol=0) if origin == 'far' else {}
        torch.testing.assert_close(results_of(resumed), results_of(whole), **exactly)


@pytest.mark.parametrize('feature', FEATURES)
def test_it_trains_scores_saves_and_resumes_as_on_the_cpu(feature):
    on_ranks(run_on_both, feature, world_size=1)


def leave_a_tensor_behind():
    stand_in.plug_in()
    weight = torch.ones(())
    train(by_iter(1), model=headed(factors=dict(main=weight)))  # a scalar may stay
    train(by_iter(1), model=headed(factors=dict(main=weight[None])))


def test_it_catches_a_tensor_that_is_left_on_the_cpu():
    with pytest.raises(RuntimeError, match=r'on the same device, in aten\.mul'):
        on_ranks(leave_a_tensor_behind, world_size=1)
