"""Shared memory, descriptors and pinned memory."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from mmengine.structures import BaseDataElement, InstanceData

from mmext_omni import build_dataloader
from tests.support.processes import ENV
from tests.support.toys import Do, Rows, by_epoch, loader, needs_gpu, source, train

SMALL_SHM = ['unshare', '-rm', 'sh', '-c']
MOUNT = 'mount -t tmpfs -o size=1m small /dev/shm'


def with_small_shared_memory(collate):
    if subprocess.run(['sh', '-c', shlex.join([*SMALL_SHM, MOUNT])]).returncode:
        pytest.skip('cannot mount a /dev/shm of its own')
    program = (
        'import torch, mmext_omni\n'
        'images = [torch.ones(300_000) for _ in range(6)]\n'
        f'loader = mmext_omni.build_dataloader(images, 2, 1, collate_fn={collate})\n'
        'print("sum:", sum(int(image.sum()) for batch in loader for image in batch))'
    )
    command = f'{MOUNT} && {shlex.join([sys.executable, "-c", program])} 2>&1'
    return subprocess.run(
        [*SMALL_SHM, command], capture_output=True, text=True, env=ENV
    )


@pytest.mark.slow
def test_with_full_shared_memory_it_says_so_once_and_goes_on():
    output = with_small_shared_memory('list').stdout
    assert output.count('/dev/shm is full') == 1
    assert 'sum: 1800000' in output


@pytest.mark.slow
def test_a_collate_function_that_needs_shared_memory_fails_with_the_cause():
    run = with_small_shared_memory('torch.utils.data.default_collate')
    assert run.returncode == 1
    assert '/dev/shm seems to be full' in run.stdout and '--shm-size' in run.stdout


class DiesOfBusError(Rows):
    def __getitem__(self, row):
        time.sleep(0.5)  # until the trainer waits for it
        signal.raise_signal(signal.SIGBUS)


def test_a_bus_error_that_comes_during_the_wait_is_explained():
    with pytest.raises(RuntimeError) as caught:
        list(build_dataloader(DiesOfBusError(2), 2, 1))
    assert '/dev/shm seems to be full' in caught.exconly()


@pytest.fixture
def is_pinned(monkeypatch):
    """Without a GPU, torch runs its pinning thread, and pinning only marks a copy."""
    if torch.cuda.is_available():
        return torch.Tensor.is_pinned
    if not hasattr(torch, 'accelerator'):
        pytest.skip('this torch cannot be told that it has a device')
    pinned = {}

    def pin(tensor, *_):
        copy = tensor.clone()
        pinned[copy.data_ptr()] = copy
        return copy

    monkeypatch.setattr(torch.Tensor, 'pin_memory', pin)
    answers = dict(
        is_available=True,
        current_accelerator=torch.device('cpu'),
        current_device_index=0,
        set_device_index=None,
    )
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, a=answer, **__: a)
    return lambda tensor: tensor.data_ptr() in pinned


@pytest.mark.parametrize('workers', [0, 1])
def test_pinning_reaches_inside_data_samples(is_pinned, workers):
    boxes = InstanceData(bboxes=torch.ones(2, 4))
    row = dict(inputs=torch.ones(3), sample=BaseDataElement(boxes=boxes))
    (batch,) = build_dataloader([row], 1, workers, pin_memory=True)
    assert is_pinned(batch['inputs'][0]) and is_pinned(batch['sample'][0].boxes.bboxes)
    assert batch['sample'][0].boxes.bboxes.tolist() == [[1] * 4] * 2
    (batch,) = build_dataloader([row], 1, workers)
    assert not is_pinned(batch['inputs'][0])


class Heavy(Rows):
    def __getitem__(self, row):
        return dict(super().__getitem__(row), ballast=torch.zeros(20_000))


def with_a_list(samples):
    """Too small each to be left in the shared memory that they would be stacked in."""
    ballast = [sample.pop('ballast') for sample in samples]
    return dict(torch.utils.data.default_collate(samples), ballast=ballast)


def open_files():
    """The descriptors of this process, and its files in shared memory."""
    paths = [f'/proc/self/fd/{number}' for number in os.listdir('/proc/self/fd')]
    names = []
    for path in paths:
        with suppress(FileNotFoundError):  # a queue's thread has just closed it
            names.append(os.readlink(path))
    names += [one.path for one in psutil.Process().memory_maps(grouped=False)]
    return len(paths), sum(name.startswith('/dev/shm') for name in names)


@pytest.mark.parametrize('pin_memory', [False, True])
def test_nothing_is_left_of_workers_that_restart_each_epoch(is_pinned, pin_memory):
    counts = []
    main = loader(num_workers=2, pin_memory=pin_memory, collate_fn=with_a_list)
    train(
        by_epoch(12, sources=dict(web=dict(source(6, 'web'), dataset=Heavy(6)))),
        dict(main, dataset=Heavy(8)),
        [Do(before_train_epoch=lambda _: counts.append(open_files()))],
    )
    early, late = (map(min, zip(*part)) for part in (counts[2:6], counts[-4:]))
    assert list(late) == list(early)


@needs_gpu
def test_the_prefetcher_takes_one_stream_for_all_passes():
    batches = build_dataloader([torch.ones(10**6)] * 4, 2, device='cuda')
    torch.cuda.empty_cache()
    for _ in range(10):
        list(batches)
    assert len({segment['stream'] for segment in torch.cuda.memory_snapshot()}) <= 2
