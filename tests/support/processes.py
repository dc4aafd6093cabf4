"""Real processes for tests: ranks on gloo, and the command-line tools."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from tests.support.toys import ROOT

# Forked from a clean server that has done the slow imports once.
_context = multiprocessing.get_context('forkserver')
_IMPORTED_LATE = (
    'matplotlib.backends.backend_agg',
    'matplotlib.figure',
    'torch._dynamo',
    'torch.distributed.checkpoint',
    'torch.utils.cpp_extension',
)
ENV = dict(os.environ, PYTHONPATH=str(ROOT), OMP_NUM_THREADS='1')


def preload(*modules):
    _context.set_forkserver_preload(
        ['tests.support.processes', *_IMPORTED_LATE, *modules]
    )


preload()


def _be_rank(function, args, rank, world_size, folder, cwd, backend):
    os.chdir(cwd)
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `&` would ignore it
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    if backend == 'nccl':
        torch.cuda.set_device(rank)
    if world_size > 1 or backend == 'nccl':
        store = dist.FileStore(f'{folder}/store', world_size)
        timeout = timedelta(seconds=60)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout
        )
    try:
        outcome = function(*args)
    except Exception as error:
        traceback.print_exc()
        outcome = error
    torch.save(outcome, f'{folder}/{rank}.pt')


class Ranks:
    """Runs `function(*args)` in `world_size` processes, each its own process group."""

    def __init__(self, function, *args, world_size=2, backend='gloo'):
        self._folder = tempfile.mkdtemp(dir='.')
        # Importing mmengine asks for CUDA, after which a forked process cannot use it.
        context = (
            multiprocessing.get_context('spawn') if backend == 'nccl' else _context
        )
        self.processes = [
            context.Process(
                target=_be_rank,
                args=(
                    function,
                    args,
                    rank,
                    world_size,
                    self._folder,
                    os.getcwd(),
                    backend,
                ),
            )
            for rank in range(world_size)
        ]
        former = os.environ.get('PYTHONPATH', '')
        os.environ['PYTHONPATH'] = ENV['PYTHONPATH']  # for the server's preloading
        try:
            for process in self.processes:
                process.start()
        finally:
            os.environ['PYTHONPATH'] = former

    def exit_codes(self, timeout=120):
        for process in self.processes:
            process.join(timeout)
        codes = [process.exitcode for process in self.processes]
        for process in self.processes:
            process.kill()
        return codes

    def outcomes(self):
        """What each rank returned, or the exception that it raised."""
        assert self.exit_codes() == [0] * len(self.processes)
        files = sorted(Path(self._folder).glob('*.pt'))
        return [torch.load(file, weights_only=False) for file in files]


def on_ranks(function, *args, **options):
    outcomes = Ranks(function, *args, **options).outcomes()
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, 'waited in vain'
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children_of(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def run_tool(name, *args, env=ENV):
    command = [sys.executable, str(ROOT / 'tools' / name), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def free_port():
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return str(probe.getsockname()[1])
