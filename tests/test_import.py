import subprocess
import sys

import pytest
from mmengine.registry import DATA_SAMPLERS, HOOKS, LOOPS

import mmext_omni
from tests.support.processes import ENV

PROBE = """
import os, random, signal, sys, threading, warnings
import mmengine.runner, numpy, torch

def state():
    generators = random.getstate(), numpy.random.get_state()[1].tolist()
    handlers = [signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1)]
    allowed = getattr(torch.serialization, 'get_safe_globals', list)()
    return (
        generators, torch.get_rng_state().tolist(), handlers, set(allowed),
        dict(os.environ), threading.active_count(), list(warnings.filters),
        dict(vars(mmengine.runner.Runner)), os.listdir(),
        {'matplotlib', 'seaborn', 'mmcv', 'sklearn'} & set(sys.modules),
    )

before = state()
import mmext_omni
sys.exit(state() != before)
"""


@pytest.mark.slow
def test_importing_registers_things_and_does_nothing_else():
    done = subprocess.run([sys.executable, '-c', PROBE], env=ENV, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b'')


def test_every_loop_hook_and_sampler_is_in_a_root_registry():
    registered = {**LOOPS.module_dict, **HOOKS.module_dict, **DATA_SAMPLERS.module_dict}
    public = [n for n in mmext_omni.__all__ if n.endswith(('Loop', 'Hook', 'Sampler'))]
    assert len(public) == 9
    assert all(registered[name] is getattr(mmext_omni, name) for name in public)
