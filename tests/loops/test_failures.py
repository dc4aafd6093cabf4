"""Mistakes are refused before training, and errors say where they happened."""

import os
import signal

import pytest
from mmengine.hooks import EarlyStoppingHook
from mmengine.registry import LOOPS, MODELS
from mmengine.runner import BaseLoop
from torch.utils.checkpoint import checkpoint

from mmext_omni import ConfigError, OmniEvalHook, current_source
from tests.support.processes import Ranks, on_ranks
from tests.support.toys import (
    Net,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    make_runner,
    source,
    train,
    validation,
)

WEB = source(4, 'web', sampler=dict(type='DefaultSampler', shuffle=False))


@MODELS.register_module()
class Picky(Net):
    def forward(self, rows, origins, **others):
        if any(pair == ('web', 3) for pair in zip(origins, rows.tolist())):
            raise IndexError('no such class')
        return super().forward(rows=rows, origins=origins, **others)


@pytest.mark.parametrize(
    'mix', [None, dict(type='JointMix'), dict(type='JointMix', combine='sum')]
)
def test_an_error_in_training_names_the_source_and_the_rows(mix):
    with pytest.raises(IndexError, match=r"no such class\n.*'web', rows \[2, 3\]"):
        train(by_iter(sources=dict(web=WEB), mix=mix), model=dict(type='Picky'))


@pytest.mark.parametrize('in_hook', [False, True])
def test_an_error_in_evaluation_names_the_set_and_the_rows(in_hook):
    sets = None if in_hook else dict(web=dict(dataloader=WEB))
    hooks = [OmniEvalHook(name='web', dataloader=WEB)] * in_hook
    val = validation(val_cfg=dict(type='OmniValLoop', sources=sets))
    with pytest.raises(IndexError, match=r"no such class\n.*'web', rows \[2, 3\]"):
        train(by_epoch(1), hooks=hooks, model=dict(type='Picky'), **val)


@MODELS.register_module()
class Recomputing(Net):
    """As a backbone with `with_cp=True`."""

    def forward(self, inputs, **others):
        features = checkpoint(self.trunk, inputs.requires_grad_(), use_reentrant=True)
        return dict(loss=self.heads[current_source()](features).mean())


def train_recomputing():
    model = dict(type='Recomputing', heads=('main', 'web'))
    train(by_iter(sources=dict(web=WEB)), model=model, find_unused_parameters=True)


@pytest.mark.slow
def test_a_head_per_source_under_with_cp_gets_advice():
    with pytest.raises(ConfigError, match='with_cp=False.*use_reentrant=False'):
        on_ranks(train_recomputing)


def watching(watcher, key):
    saver = dict(type='CheckpointHook', save_best=key, rule='less')
    return dict(
        save_best=dict(checkpoint=saver),
        EarlyStoppingHook=dict(hooks=[EarlyStoppingHook(key, 'less', strict=True)]),
        ReduceOnPlateauLR=dict(
            param_scheduler=dict(type='ReduceOnPlateauLR', monitor=key)
        ),
    )[watcher]


@pytest.mark.parametrize('prefix', [None, 'p'])
@pytest.mark.parametrize(
    'watcher', ['save_best', 'EarlyStoppingHook', 'ReduceOnPlateauLR']
)
def test_a_watched_key_must_be_under_a_set(watcher, prefix):
    val_cfg = dict(type='OmniValLoop', sources=dict(web=dict(dataloader=WEB)))
    val = dict(
        validation(val_cfg=val_cfg), val_evaluator=dict(type='MeanError', prefix=prefix)
    )
    key = 'p/error' if prefix else 'error'
    runner = make_runner(by_epoch(1), **val, **watching(watcher, f'wbe/{key}'))
    with pytest.raises(ConfigError, match=f"{watcher} watches 'wbe/.*'web', 'mean'"):
        runner.train()
    assert runner.iter == 0
    for good in (key, f'web/{key}', f'mean/{key}'):
        assert train(by_epoch(1), **val, **watching(watcher, good)).iter == 5


@LOOPS.register_module()
class BareValLoop(BaseLoop):
    """Has no `dataloader`, as mmagic's has none."""

    def __init__(self, runner, dataloader, evaluator):
        self._runner, self.runs = runner, 0

    def run(self):
        self.runs += 1


def train_with_a_bare_loop(*hooks):
    saver = dict(type='OmniCheckpointHook')
    val = validation(val_cfg=dict(type='BareValLoop'))
    return train(by_epoch(), loader(), hooks, saver, **val).val_loop.runs


def test_any_validation_loop_is_taken():
    assert train_with_a_bare_loop() == 2


def stop_with_a_bare_loop():
    train_with_a_bare_loop(at_iter(7, lambda _: os.kill(os.getpid(), signal.SIGTERM)))


@pytest.mark.slow
def test_it_does_not_hide_the_exit_status():
    assert Ranks(stop_with_a_bare_loop, world_size=1).exit_codes() == [75]
