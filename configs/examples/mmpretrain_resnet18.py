"""A stock mmpretrain config, with a second image folder.

Expects <class>/<image> under data/{train,val} and data/web/{train,val}. web's classes
are among train's.
"""

_base_ = 'mmpretrain::resnet/resnet18_8xb32_in1k.py'
custom_imports = dict(imports=['mmext_omni'])

num_classes = 10
data_preprocessor = dict(num_classes=num_classes)
model = dict(
    head=dict(
        num_classes=num_classes,
        loss=dict(type='LabelSmoothLoss', label_smooth_val=0.1),  # takes mixed labels
    ),
    train_cfg=dict(augments=dict(type='Mixup', alpha=0.2)),
)

train_set = dict(
    type='CustomDataset', data_root='data/train', pipeline=_base_.train_pipeline
)
val_set = dict(
    type='CustomDataset', data_root='data/val', pipeline=_base_.test_pipeline
)
web_train, web_val = dict(data_root='data/web/train'), dict(data_root='data/web/val')

# mmpretrain's own script supplies this collate_fn; other scripts do not.
train_dataloader = dict(
    dataset=dict(train_set, _delete_=True), collate_fn=dict(type='default_collate')
)
val_dataloader = dict(
    dataset=dict(val_set, _delete_=True), collate_fn=dict(type='default_collate')
)
test_dataloader = val_dataloader

train_cfg = dict(
    _delete_=True,
    type='OmniEpochTrainLoop',
    max_epochs=100,
    sources=dict(web=dict(like='main', dataset=web_train)),
    mix=dict(type='RatioMix', ratio=dict(main=2, web=1)),
)
sets = dict(
    web=dict(
        like='main',
        dataloader=dict(dataset=web_val),
    )
)
val_cfg = dict(type='OmniValLoop', sources=sets)
test_cfg = dict(type='OmniTestLoop', sources=sets)

default_hooks = dict(
    eval=dict(type='OmniEvalHook', initial=True),
    checkpoint=dict(type='OmniCheckpointHook', interval=1),
)
custom_hooks = [
    # The last ten epochs see both sources' images whole, and without Mixup.
    dict(
        type='SwitchRecipeHook',
        schedule=[
            dict(
                action_epoch=91,
                train_pipeline=_base_.test_pipeline,
                batch_augments=None,
            )
        ],
    ),
    dict(type='PreciseBNHook', num_samples=8192, priority='ABOVE_NORMAL'),
]
