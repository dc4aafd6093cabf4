"""Two tasks on one trunk: one names the digit, and one tells odd from even on MNIST."""

_base_ = 'ratio.py'

model = dict(
    _delete_=True,
    type='OmniModel',
    tasks=dict(main=_base_.model, mnist=dict(like='main', heads=dict(mnist=2))),
    shared=['trunk'],
)
train_cfg = dict(sources=dict(mnist=dict(dataset=dict(parity=True))))
val_cfg = dict(sources=dict(mnist=dict(dataloader=dict(dataset=dict(parity=True)))))
