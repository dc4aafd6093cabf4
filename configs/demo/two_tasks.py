"""A head per source: one names the digit, and one tells odd from even on MNIST."""

_base_ = 'ratio.py'

model = dict(heads=dict(main=10, mnist=2))
train_cfg = dict(sources=dict(mnist=dict(dataset=dict(parity=True))))
val_cfg = dict(sources=dict(mnist=dict(dataloader=dict(dataset=dict(parity=True)))))
# Each step leaves the other head without a gradient, which DDP must be told.
find_unused_parameters = True
