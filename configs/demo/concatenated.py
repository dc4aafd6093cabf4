"""Both datasets as one, the stock way. The 20 digits drown among 4,500 of MNIST."""

_base_ = 'target_only.py'

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='ConcatDataset',
        datasets=[
            _base_.train_dataloader.dataset,
            dict(type='MNISTDataset', pipeline=_base_.train_pipeline),
        ],
    )
)
