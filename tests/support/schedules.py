"""Runs whose schedule changes at a resume."""

from tests.support.toys import Do, make_runner, sgd, validation

WARM = dict(type='LinearLR', by_epoch=False, start_factor=0.1, end=4)
COSINE = dict(type='CosineAnnealingLR', convert_to_iter_based=True)
STEPS = dict(type='MultiStepLR', milestones=[1, 3], gamma=0.5)
PLATEAU = dict(type='ReduceOnPlateauLR', monitor='error', patience=0, threshold=0.9)
MOMENTUM = dict(type='CosineAnnealingMomentum', by_epoch=False, eta_min=0.5)
GROUPS = dict(paramwise_cfg=dict(custom_keys=dict(trunk=dict(lr_mult=0.1))))
BEFORE = dict(param_scheduler=[WARM, STEPS], optim_wrapper=sgd(**GROUPS))
CHANGES = dict(
    changed=dict(param_scheduler=[WARM, COSINE]),
    added=dict(param_scheduler=[MOMENTUM, WARM, STEPS, PLATEAU]),
    removed=dict(param_scheduler=STEPS),
    none=dict(param_scheduler=None),
    lr=dict(
        optim_wrapper=dict(GROUPS, optimizer=dict(type='SGD', lr=0.2, momentum=0.9))
    ),
    scaled=dict(auto_scale_lr=dict(enable=True, base_batch_size=8)),
)


def run(loop, saver=(), hooks=(), **options):
    """The Runner, and each group's settings at each iteration."""
    values = {}

    def note(runner):
        groups = runner.optim_wrapper.param_groups
        values[runner.iter] = [(one['lr'], one.get('momentum')) for one in groups]

    saver = {
        **dict(type='OmniCheckpointHook', by_epoch=False, interval=1),
        **dict(saver),
    }
    settings = {**validation(), **BEFORE, **options}
    runner = make_runner(
        loop, None, [Do(before_train_iter=note), *hooks], saver, **settings
    )
    runner.train()
    return runner, values
