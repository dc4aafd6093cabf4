"""A curriculum: MNIST alone for the first half of the run, and then the digits."""

_base_ = 'weighted.py'

train_cfg = dict(
    mix=dict(
        weights=dict(main=0, mnist=1),
        schedule=dict(by='fraction', points=[(0.5, dict(main=1, mnist=0))]),
    )
)
