"""Runs one config for real and dry, and compares every value."""

import copy

import torch.distributed as dist
from mmengine.config import Config
from mmengine.optim import OptimWrapperDict
from mmengine.runner import Runner

from mmext_omni import preview_schedule
from tests.support.toys import Do, loader, sgd, source

EPOCHS = dict(by_epoch=True, max_epochs=4)
COSINE = dict(type='CosineAnnealingLR', convert_to_iter_based=True)
GROUPS = dict(paramwise_cfg=dict(custom_keys=dict(trunk=dict(lr_mult=0.1))))
WEB = dict(web=source(14, 'web', batch_size=4))
MIXES = dict(
    ratio=dict(type='RatioMix', ratio=[2, 3]),
    weighted=dict(type='WeightedMix', weights='size', order='even'),
    capped=dict(type='WeightedMix', max_passes=dict(web=1), order='even'),
    scheduled=dict(
        type='WeightedMix',
        order='even',
        schedule=dict(by='epoch', points=[(0, [0, 1]), (2, [1, 0])]),
    ),
    joint=dict(type='JointMix', combine='sum', length='min'),
)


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
