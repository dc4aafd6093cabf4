"""Large models: what a rank holds under OmniFSDP, and how long a save stalls it."""

import ctypes
import multiprocessing
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
from harness import interleave, ratio_row
from mmengine.runner import Runner
from workloads import Tiny, Trivial, loader

WIDTH, RANKS = 2048, 2
#: 101 million parameters; and 84 million, which with Adam's moments are 1 GB.
HELD_LAYERS, SAVED_LAYERS = 24, 20
M_MMAP_THRESHOLD = -3
WRAPPERS = dict(
    fsdp=dict(type='OmniFSDP', shard=['Linear']),
    ddp=dict(device_ids=None, broadcast_buffers=False),
)


class Deep(Tiny):
    def __init__(self, layers):
        super().__init__()
        widths = zip([4, *[WIDTH] * layers], [WIDTH] * (layers + 1))
        self.linear = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in widths))


def make_runner(layers, wrapper, iterations, saver=None):
    torch.set_num_threads(1)
    return Runner(
        Deep(layers),
        '.',
        train_cfg=dict(type='OmniIterTrainLoop', max_iters=iterations),
        train_dataloader=loader(Trivial(100), 2),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=1e-5)),
        default_hooks=dict(checkpoint=saver),
        launcher='pytorch' if wrapper else 'none',
        cfg=dict(model_wrapper_cfg=WRAPPERS.get(wrapper)),
    )


def held(wrapper):
    """Megabytes: of parameters and optimizer state, and the process's peak."""
    # Or glibc would keep most of what has been freed, and RSS would count it.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
    runner = make_runner(HELD_LAYERS, wrapper, 4)
    runner.train()
    state = runner.optim_wrapper.optimizer.state
    tensors = [t for p in runner.model.parameters() for t in (p, *state[p].values())]
    local = (t.to_local() if hasattr(t, 'to_local') else t for t in tensors)
    size = sum(one.untyped_storage().nbytes() for one in local)
    return size / 1e6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def stall(wrapper, background):
    """The seconds that a save takes from training, if the one before is written."""
    saver = dict(type='OmniCheckpointHook', by_epoch=False, background=background)
    runner = make_runner(SAVED_LAYERS, wrapper, 3, dict(saver, interval=1))
    hook, waits = runner.hooks[-1], []
    save = hook.after_train_iter

    def timed(runner, **arguments):
        began = time.perf_counter()
        save(runner, **arguments)
        waits.append(time.perf_counter() - began)
        pointer, name = 'last_checkpoint', f'iter_{runner.iter + 1}.pth'
        while not (os.path.exists(name) and os.path.exists(pointer)):
            time.sleep(0.05)

    hook.after_train_iter = timed
    runner.train()
    return statistics.median(waits)


def be_rank(rank, function, args):
    os.environ['LOCAL_RANK'] = str(rank)
    store = dist.FileStore('store', RANKS)
    dist.init_process_group('gloo', store=store, rank=rank, world_size=RANKS)
    return function(*args)


def on_ranks(function, *args):
    """The result of rank 0, which is this process."""
    start = multiprocessing.get_context('fork').Process
    others = [start(target=be_rank, args=(n, function, args)) for n in range(1, RANKS)]
    for process in others:
        process.start()
    result = be_rank(0, function, args)
    for process in others:
        process.join()
    return result


def run(rounds, jpegs):
    rounds = min(rounds, 3)
    sizes = interleave(rounds, **{name: (on_ranks, held, name) for name in WRAPPERS})
    (ours, our_rss), (theirs, their_rss) = (zip(*sizes[name]) for name in WRAPPERS)
    work = "a rank's parameters and optimizer state, `OmniFSDP`, 2 ranks"
    yield ratio_row(work, 'DDP', ours, theirs, 'MB', at_most=0.55)
    yield ratio_row(
        "that rank's process at its peak (RSS)", 'DDP', our_rss, their_rss, 'MB'
    )

    for work, start in [
        ('wait for a checkpoint of 1 GB, `background=True`', (stall, None)),
        ('the same, `OmniFSDP`, 2 ranks', (on_ranks, stall, 'fsdp')),
    ]:
        waits = interleave(rounds, ours=(*start, True), theirs=(*start, False))
        yield ratio_row(work, 'a blocking save', *waits.values(), 's', at_most=0.3)
