"""The baseline: 20 labelled digits, and nothing else. The other configs build on it."""

custom_imports = dict(imports=['mmext_omni', 'mmext_omni.demo'])
randomness = dict(seed=0)

train_pipeline = [
    dict(type='RandomResize', scale=[(16, 16), (18, 18)]),
    dict(type='RandomShift', pixels=1),
    dict(type='CenterCrop', crop_size=16),
    dict(type='Resize', scale=(8, 8), interpolation='area'),
    dict(type='PackDigit'),
]
test_pipeline = [dict(type='PackDigit')]

train_dataloader = dict(
    batch_size=20,
    dataset=dict(type='DigitsDataset', labels_per_class=2, pipeline=train_pipeline),
    sampler=dict(type='DefaultSampler', shuffle=True),
    collate_fn=dict(type='default_collate'),
)
val_dataloader = dict(
    batch_size=200,
    dataset=dict(type='DigitsDataset', split='val', pipeline=test_pipeline),
    sampler=dict(type='DefaultSampler', shuffle=False),
    collate_fn=dict(type='default_collate'),
)
test_dataloader = dict(
    val_dataloader, dataset=dict(val_dataloader['dataset'], split='test')
)
val_evaluator = dict(type='DigitAccuracy')
test_evaluator = val_evaluator

model = dict(type='DigitClassifier')
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=3e-3, weight_decay=0.01))
param_scheduler = dict(type='CosineAnnealingLR', by_epoch=False)

train_cfg = dict(type='OmniIterTrainLoop', max_iters=800, val_interval=200)
val_cfg = dict(
    type='OmniValLoop',
    sources=dict(
        mnist=dict(
            dataloader=dict(
                dataset=dict(type='MNISTDataset', split='val', pipeline=test_pipeline)
            )
        )
    ),
)
test_cfg = dict()

default_hooks = dict(
    eval=dict(type='OmniEvalHook', initial=True),
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
    checkpoint=dict(
        type='OmniCheckpointHook', by_epoch=False, interval=200, max_keep_ckpts=1
    ),
)
log_processor = dict(by_epoch=False)
