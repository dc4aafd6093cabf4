"""Runs one config for real and dry, and compares every value."""

import copy

import torch.distributed as dist
from mmengine.config import Config
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmext_omni import preview_schedule

from ..toys import Do, loader, sgd

EPOCHS = dict(by_epoch=True, max_epochs=4)
COSINE = dict(type='CosineAnnealingLR', convert_to_iter_based=True)


def config(**settings):
    defaults = dict(
        work_dir='real',
        model=dict(type='Net'),
        randomness=dict(seed=0),
        train_dataloader=loader(9),
        train_cfg=EPOCHS,
        optim_wrapper=sgd(),
        param_scheduler=COSINE,
        default_hooks=dict(checkpoint=None),
    )
    return Config(copy.deepcopy({**defaults, **settings}))


def real_run(cfg, parameter='lr'):
    """The Runner, the distinct curves that its optimizers followed, and the epochs."""
    rows, epochs = [], []

    def read(group):
        if parameter == 'momentum' and 'betas' in group:
            return group['betas'][0]
        return group[dict(wd='weight_decay').get(parameter, parameter)]

    def note(runner):
        wrapper = runner.optim_wrapper
        wrappers = (
            wrapper.values() if isinstance(wrapper, OptimWrapperDict) else [wrapper]
        )
        rows.append([read(g) for one in wrappers for g in one.optimizer.param_groups])
        epochs.append(runner.epoch)

    if dist.is_initialized():
        cfg.merge_from_dict(
            dict(launcher='pytorch', model_wrapper_cfg=dict(device_ids=None))
        )
    runner = Runner.from_cfg(cfg)
    runner.register_hook(Do('LOWEST', before_train_iter=note))
    runner.train()
    return runner, list(map(list, dict.fromkeys(zip(*rows)))), epochs


def curves_of(schedule):
    return [values.tolist() for values in schedule.curves.values()]


def assert_dry_equals_real(cfg, parameter='lr', **options):
    _, curves, epochs = real_run(cfg, parameter)
    schedule = preview_schedule(cfg, parameter=parameter, **options)
    assert curves_of(schedule) == curves
    assert schedule.columns()['epoch'].tolist() == epochs
    return schedule
