"""Metric learning: each batch holds 4 images from each of 8 classes."""

_base_ = 'target_only.py'

model = dict(type='DigitEmbedder')
train_dataloader = dict(
    batch_size=32,
    dataset=dict(labels_per_class=None),
    sampler=dict(type='MPerClassSampler', m_per_class=4, batch_size=32),
)
train_cfg = dict(max_iters=400)
val_cfg = dict(sources=dict(mnist=None))
val_evaluator = dict(type='NearestNeighbourAccuracy')
test_evaluator = dict(type='NearestNeighbourAccuracy')
