"""Every batch holds 5 of the digits and 15 of MNIST."""

_base_ = 'weighted.py'

train_dataloader = dict(batch_size=5)
train_cfg = dict(
    sources=dict(mnist=dict(batch_size=15)),
    mix=dict(_delete_=True, type='JointMix', combine='concat'),
)
