from pathlib import Path

import pytest
import torch
from mmengine.device import get_device
from mmengine.dist import get_rank
from mmengine.model import ExponentialMovingAverage
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import OPTIMIZERS
from torch import nn

from mmext_omni import CheckpointError, ConfigError, OmniFSDP
from mmext_omni.utils.context import using_source
from tests.support.processes import Ranks, on_ranks
from tests.support.sharded_runs import FSDP, needs_fsdp, trained
from tests.support.toys import Net, train

pytestmark = [needs_fsdp, pytest.mark.slow]


LINEAR = dict(FSDP, shard=['Linear'])
ZERO = dict(type='ZeroRedundancyOptimizer', optimizer_type='SGD', lr=0.1)


def with_tied_heads():
    model = Net(heads=('main', 'web'))
    model.heads['web'].weight = model.heads['main'].weight
    return dict(model=model)


def with_two_optimizers():
    model = Net()
    parts = dict(a=model.trunk, b=model.heads).items()
    several = {n: OptimWrapper(torch.optim.SGD(m.parameters(), 0.1)) for n, m in parts}
    return dict(model=model, optim_wrapper=OptimWrapperDict(**several))


def train_with(wrapper, options):
    trained(wrapper, 'run', **(options() if callable(options) else options))


@pytest.mark.parametrize(
    ('message', 'wrapper', 'options'),
    [
        ('EMAHook, which keeps a whole', FSDP, dict(hooks=[dict(type='EMAHook')])),
        ('AutoMix. Find the mix on a smaller', FSDP, dict(mix=dict(type='AutoMix'))),
        (
            'ZeroRedundancyOptimizer. Use',
            FSDP,
            dict(optim_wrapper=dict(optimizer=ZERO)),
        ),
        ('several optimizers', LINEAR, with_two_optimizers),
        ("module 'Trunck'. Did you mean 'Trunk'", dict(FSDP, shard=['Trunck']), {}),
        ("param_dtype cannot be 'float16'", dict(FSDP, param_dtype='float16'), {}),
        ('web.weight is tied to heads.main.weight', LINEAR, with_tied_heads),
    ],
)
def test_what_cannot_be_sharded_is_refused_on_every_rank(message, wrapper, options):
    for error in Ranks(train_with, wrapper, options).outcomes():
        assert isinstance(error, ConfigError) and message in str(error)


def train_and_save_by_hand():
    stock = dict(by_epoch=False, max_iters=2)
    with pytest.raises(ConfigError, match='needs an Omni train loop'):
        train(stock, cfg=dict(model_wrapper_cfg=LINEAR))
    runner = trained(FSDP, 'run')
    if runner.rank == 0:
        with pytest.raises(CheckpointError, match="rank 0's share alone"):
            runner.save_checkpoint('run', 'mine.pth')
        assert not Path('run/mine.pth').exists()


def test_a_stock_loop_and_a_save_by_hand_are_refused():
    on_ranks(train_and_save_by_hand)


@pytest.mark.parametrize('version', ['2.5.1'] + ['2.8.0'] * (get_device() == 'cpu'))
def test_an_older_torch_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, '__version__', version)
    with pytest.raises(ConfigError, match=f'needs torch 2.[69] .* this is {version}'):
        OmniFSDP(Net(), ['Linear'])


@OPTIMIZERS.register_module()
class ByNorm(torch.optim.SGD):
    """Scales its step by a norm, as LARS does."""

    def __init__(self, params, lr):
        super().__init__(params, lr)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for one in (one for one in group['params'] if one.grad is not None):
                one -= (
                    group['lr'] * one.norm().item() / one.grad.norm().item() * one.grad
                )


@OPTIMIZERS.register_module()
class Untriable(torch.optim.SGD):
    def __init__(self, params, **settings):
        super().__init__(params, lr=settings['lr'])


class Odd(Net):
    def __init__(self, habit):
        super().__init__(heads=('main', 'other'))
        self.habit = habit
        if habit == 'teacher':
            self.teacher = ExponentialMovingAverage(self.trunk)
        if habit == 'shared':
            self.again = nn.Sequential(self.trunk[0])

    def forward(self, *args, **kwargs):
        weight = self.heads['main'].weight
        if self.habit == 'data':
            weight.data.mul_(0.9)
        if self.habit == 'later' and len(self.seen) == 5:
            with torch.no_grad():
                weight.clamp_(-9, 9)
        if self.habit == 'routed later' and not self.seen:
            with using_source('other'):
                other = super().forward(*args, **kwargs)['loss']
            return dict(super().forward(*args, **kwargs), loss_other=other)
        is_routed = 'routed' in str(self.habit) and get_rank()
        with using_source('other' if is_routed else None):
            return super().forward(*args, **kwargs)


def silent_faults():
    wrapper = dict(FSDP, shard=['Sequential'])
    for message, habit, optimizer in [
        ('ByNorm, which moves a sharded parameter otherwise', None, 'ByNorm'),
        ('cannot try Untriable on shards', None, 'Untriable'),
        ('teacher.avg_parameters, of a Exponential.* holds on to', 'teacher', 'SGD'),
        ('writes to heads.main.weight in its forward', 'data', 'SGD'),
        ('writes to heads.main.weight in its forward', 'later', 'SGD'),
        ('only some ranks have used heads.main.weight', 'routed', 'SGD'),
        ('again.0.weight is tied to trunk.0.weight', 'shared', 'SGD'),
    ]:
        optim_wrapper = dict(optimizer=dict(type=optimizer, lr=0.1))
        with pytest.raises(ConfigError, match=message):
            trained(wrapper, 'run', model=Odd(habit), optim_wrapper=optim_wrapper)
    one_window = dict(optimizer=dict(type='SGD', lr=0.1), accumulative_counts=100)
    with pytest.raises(ConfigError, match='only some ranks have used heads.main'):
        trained(wrapper, 'run', model=Odd('routed later'), optim_wrapper=one_window)
    with pytest.raises(ConfigError, match="unknown class of module 'ModuleDict'"):
        trained(dict(FSDP, shard=['ModuleDict']), 'run', model=Net())


def test_what_would_train_to_other_weights_than_ddps_is_refused():
    on_ranks(silent_faults)
