"""The README's picture. From the checkout's root:

omni-vis-lr configs/examples/curriculum.py -d 1281167 web=9000000 synthetic=500000 \\
    -n 8 --title 'A curriculum over three sources' -s docs/images/schedule.png
"""

_base_ = '../demo/target_only.py'

train_dataloader = dict(batch_size=32)
other = dict(dataset=dict(type='MNISTDataset', pipeline=_base_.train_pipeline))
train_cfg = dict(
    _delete_=True,
    type='OmniEpochTrainLoop',
    max_epochs=100,
    epoch_length=5000,
    sources=dict(web=other, synthetic=other),
    mix=dict(
        type='WeightedMix',
        schedule=dict(
            by='fraction',
            mode='linear',
            points=[(0, [1, 6, 3]), (0.5, [4, 6, 0]), (0.9, [1, 0, 0])],
        ),
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(trunk=dict(lr_mult=0.3))))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=1000),
    dict(type='CosineAnnealingLR', convert_to_iter_based=True),
]
