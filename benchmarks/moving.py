"""What it costs the trainer to receive a batch of data samples."""

import torch
from harness import interleave, ratio_row
from mmengine.structures import BaseDataElement
from workloads import Trivial, loader, on_one_source

BATCH, STEPS, WARM_UP = 128, 60, 10


class DataSamples(Trivial):
    def __getitem__(self, row):
        sample = BaseDataElement(
            metainfo=dict(sample_idx=row, img_shape=(32, 32)), label=torch.tensor([row])
        )
        return dict(
            inputs=torch.zeros(3, 32, 32, dtype=torch.uint8), data_samples=sample
        )


def trainer_milliseconds(ours):
    data = loader(DataSamples(BATCH * STEPS), BATCH, workers=2, collate='pseudo')
    return 1e3 * on_one_source(data, STEPS, ours).cpu_per_iteration(WARM_UP)


def run(rounds, jpegs):
    times = interleave(
        rounds, ours=(trainer_milliseconds, True), stock=(trainer_milliseconds, False)
    )
    work = f'trainer CPU for a `pseudo_collate` batch of {BATCH} data samples'
    yield ratio_row(work, 'the stock loop', *times.values(), 'ms', at_most=0.25)
