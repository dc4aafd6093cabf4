"""A step on the digits, then three on MNIST: 200 iterations make the same 800 steps."""

_base_ = 'target_only.py'

train_cfg = dict(
    max_iters=200,
    val_interval=50,
    sources=dict(
        mnist=dict(dataset=dict(type='MNISTDataset', pipeline=_base_.train_pipeline))
    ),
    mix=dict(type='RatioMix', ratio=dict(main=1, mnist=3)),
)
