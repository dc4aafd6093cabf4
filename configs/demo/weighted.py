"""A quarter of the steps on the digits, and the rest on MNIST."""

_base_ = 'target_only.py'

train_cfg = dict(
    sources=dict(
        mnist=dict(dataset=dict(type='MNISTDataset', pipeline=_base_.train_pipeline))
    ),
    mix=dict(type='WeightedMix', weights=dict(main=1, mnist=3)),
)
