"""AutoMix finds the one source of four that helps the digits."""

_base_ = 'target_only.py'

mnist = dict(type='MNISTDataset', pipeline=_base_.train_pipeline)
train_cfg = dict(
    sources=dict(
        mnist=dict(dataset=mnist),
        permuted=dict(dataset=dict(mnist, flaw='permuted')),
        wrong=dict(dataset=dict(mnist, flaw='wrong')),
        noise=dict(dataset=dict(mnist, flaw='noise')),
    ),
    mix=dict(type='AutoMix'),
)
default_hooks = dict(logger=dict(interval=10))
