import copy
from collections import OrderedDict, namedtuple

import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData
from torch.utils.data import DataLoader

from mmext_omni import DevicePrefetcher, build_dataloader
from mmext_omni.loading.prefetch import copier_to
from tests.support.toys import (
    Do,
    Rows,
    by_epoch,
    loader,
    needs_gpu,
    seen,
    source,
    train,
    weights,
)

Pair = namedtuple('Pair', 'left right')
DEVICES = ['meta', pytest.param('cuda', marks=needs_gpu)]


@pytest.mark.parametrize('device', DEVICES)
def test_every_tensor_moves_and_every_container_stays(device):
    one = torch.ones(2)
    element = BaseDataElement(
        metainfo=dict(path='a.jpg'), boxes=InstanceData(scores=one), views=[one]
    )
    batch = OrderedDict(a=[one, (one, 'text')], b=Pair(one, None), c=[element])
    moved, nothing, last = DevicePrefetcher([batch, None, one], device)

    tensors = [moved['a'][0], moved['a'][1][0], moved['b'].left, last]
    tensors += [moved['c'][0].boxes.scores, moved['c'][0].views[0]]
    assert {tensor.device.type for tensor in tensors} == {device}
    containers = [moved, moved['a'], moved['a'][1], moved['b'], moved['c'][0].boxes]
    assert list(map(type, containers)) == [OrderedDict, list, tuple, Pair, InstanceData]
    assert (moved['a'][1][1], moved['c'][0].metainfo, nothing) == (
        'text',
        dict(path='a.jpg'),
        None,
    )
    assert batch['a'][0] is element.boxes.scores is one


def test_it_keeps_the_loaders_length_and_attributes():
    inner = DataLoader(range(5), batch_size=2)
    outer = DevicePrefetcher(inner, 'meta')
    outer.num_workers = 3
    assert (len(outer), outer.batch_size, outer.dataset, inner.num_workers) == (
        3,
        2,
        range(5),
        3,
    )
    assert len(copy.deepcopy(outer)) == 3


def test_on_the_cpu_it_hands_out_the_loaders_own_iterator():
    batches = iter([1, 2])
    assert iter(DevicePrefetcher(batches, 'cpu')) is batches


@pytest.mark.parametrize('device', DEVICES)
def test_the_builders_device(device):
    (batch,) = build_dataloader(Rows(2), 2, device=device)
    assert batch['inputs'][0].device.type == device


def test_the_stock_runner_takes_it():
    inner = build_dataloader(Rows(6), 2, collate_fn=dict(type='default_collate'))
    runner = train(dict(by_epoch=True, max_epochs=2), DevicePrefetcher(inner))
    assert len(seen(runner)) == 6


@pytest.mark.parametrize('flag', [True, False])
def test_the_loops_flag_brings_batches_to_the_training_device(flag, monkeypatch):
    def look(runner, data_batch, **_):
        raise LookupError(data_batch['inputs'].device.type)

    monkeypatch.setattr('mmext_omni.loading.train_loader.get_device', lambda: 'meta')
    monkeypatch.setattr('mmext_omni.utils.tensors._LARGE_BYTES', 1)  # as images are
    hook = Do(with_args=True, before_train_iter=look)
    with pytest.raises(LookupError, match='meta' if flag else 'cpu'):
        train(by_epoch(device_prefetch=flag), hooks=[hook])


@needs_gpu
def test_the_loops_flag_changes_no_result():
    def run(**options):
        cfg = by_epoch(2, sources=dict(web=source(6, 'web')), **options)
        runner = train(cfg, loader(num_workers=1, persistent_workers=True))
        return seen(runner), weights(runner)

    assert run(device_prefetch=True) == run()


@needs_gpu
def test_a_batch_is_whole_when_read_and_is_not_overwritten_while_in_use():
    batches = [torch.full((4_000_000,), float(number)) for number in range(12)]
    extremes = []
    for batch in DevicePrefetcher(batches, 'cuda'):
        early = batch[-1].clone()
        torch.cuda._sleep(20_000_000)  # the host runs ahead, and frees the batch
        extremes.append(torch.stack([early, batch.min(), batch.max()]))
    assert torch.stack(extremes).tolist() == [[number] * 3 for number in range(12)]


def test_a_train_loop_copies_large_tensors_and_never_walks_small_samples():
    image, label = torch.zeros(3, 224, 224, dtype=torch.uint8), torch.zeros(1)
    labels = [BaseDataElement(label=label) for _ in range(256)]
    masks = [BaseDataElement(mask=image)]
    batch = dict(inputs=[image, image], data_samples=labels, masks=masks)
    moved = copier_to('meta', only_large=True)(batch)()
    assert moved['data_samples'] is labels
    assert all(one.is_meta for one in (*moved['inputs'], moved['masks'][0].mask))
