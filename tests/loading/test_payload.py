"""A batch arrives from a worker as it would from a stock loader."""

import copy
import pickle
from collections import namedtuple
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import pseudo_collate
from mmengine.structures import BaseDataElement, InstanceData
from torch.multiprocessing import reductions
from torch.utils.data import DataLoader, IterableDataset, default_collate

from mmext_omni import build_dataloader
from mmext_omni.loading.payload import PackedBatch
from tests.support.batches import facts

Pair = namedtuple('Pair', 'left right')
TORCH_SENDS_SPARSE = hasattr(reductions, 'reduce_sparse_tensor')
DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16),
    *(torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


class Marked(torch.Tensor):
    pass


class PicklesItself(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return str, ('its own way',)


def marked():
    tensor = torch.arange(6.0).as_subclass(Marked)
    tensor.mark = 'kept'
    return tensor


def oddities():
    image = torch.arange(3 * 200 * 100.0).view(3, 200, 100)
    pixels = np.arange(90 * 60 * 3, dtype=np.int16).reshape(90, 60, 3)
    boxes = InstanceData(bboxes=torch.ones(0, 4), masks=np.zeros((0, 9, 9), bool))
    return dict(
        dtypes=[torch.arange(5).to(dtype) for dtype in DTYPES],
        views=(image.permute(1, 2, 0), image[1, 5:, ::2], image[2, 3, 4]),
        repeated=torch.ones(3, 1).expand(3, 7),
        flagged=[torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag],
        with_grad=torch.ones(2, requires_grad=True),
        sparse=torch.eye(3).to_sparse() if TORCH_SENDS_SPARSE else None,
        subclasses=[marked(), torch.ones(1).as_subclass(PicklesItself)],
        parameter=torch.nn.Parameter(torch.ones(2), requires_grad=False),
        arrays=Pair(
            [pixels, pixels[::-1, ::2], pixels.T, pixels.astype('>f4'), pixels[0, 0]],
            [np.array(['a', '猫']), np.array([None] * 999), np.ma.array(pixels)],
        ),
        sample=BaseDataElement(metainfo=dict(path='a.jpg'), boxes=boxes, map=image),
    )


class Odd:
    def __len__(self):
        return 2

    def __getitem__(self, row):
        return oddities()


class OddStream(IterableDataset):
    def __iter__(self):
        return iter([oddities(), oddities()])


@pytest.mark.parametrize('dataset', [Odd(), OddStream()])
def test_the_same_objects_as_from_a_stock_loader(dataset):
    (ours,) = build_dataloader(dataset, 2, 1, collate_fn=list)
    (stock,) = DataLoader(dataset, 2, num_workers=1, collate_fn=list)
    for own, theirs in zip(ours, stock):
        # torch's own way forgets that these are conjugated and negated.
        assert [one.item() for one in own.pop('flagged')] == [1 - 2j, -2]
        for key, value in own.items():
            assert facts(value) == facts(theirs[key]), key


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    tensor = torch.arange(np.prod(shape, dtype=int)).view(shape)
    tensor = tensor.to(draw(st.sampled_from(DTYPES)))
    cuts = [
        slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 2))) for _ in shape
    ]
    return tensor[tuple(cuts)].permute(draw(st.permutations(range(len(shape)))))


@given(st.lists(views(), max_size=5))
def test_any_view_keeps_its_values_and_strides(tensors):
    arrived = pickle.loads(ForkingPickler.dumps(PackedBatch(tensors))).open()
    assert facts(arrived) == facts(tensors)


class Images:
    """Each image is a view of all of them, as in a dataset that is held in memory."""

    def __init__(self, side):
        self.images = torch.rand(8, 3, side, side)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        image = self.images[row]
        return dict(image=image, array=image.numpy(), corners=self.images[:, 0, 0, 0])


@pytest.mark.parametrize('side', [20, 200])
def test_a_sample_holds_only_its_own_memory(side):
    dataset = Images(side)
    (batch,) = build_dataloader(dataset, 8, 1, shuffle=False, collate_fn=pseudo_collate)
    for tensor in (
        *batch['image'],
        *batch['corners'],
        copy.deepcopy(batch['image'][0]),
    ):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert all(array.flags.owndata for array in batch['array'])
    assert torch.equal(torch.stack(batch['image']), dataset.images)
    assert np.array_equal(batch['array'], dataset.images)


def test_large_collated_tensors_arrive_whole():
    dataset = Images(200)
    (batch,) = build_dataloader(
        dataset, 8, 1, shuffle=False, collate_fn=default_collate
    )
    assert torch.equal(batch['image'], dataset.images)
    assert torch.equal(batch['array'], dataset.images)
