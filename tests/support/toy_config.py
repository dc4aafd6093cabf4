custom_imports = dict(imports=['mmext_omni', 'tests.support.toys'])
randomness = dict(seed=0)
model = dict(type='Net', dropout=0.2)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(type='Rows', size=8),
    sampler=dict(type='DefaultSampler'),
    collate_fn=dict(type='default_collate'),
)
val_dataloader = dict(train_dataloader, dataset=dict(type='Rows', size=5, noisy=False))
val_evaluator = dict(type='MeanError')
val_cfg = dict()
train_cfg = dict(
    type='OmniEpochTrainLoop',
    max_epochs=2,
    sources=dict(web=dict(dataset=dict(type='Rows', size=6, origin='web'))),
)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.04))
