import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import toys

settings.register_profile(
    'quick',
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile('quick')
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a GPU')


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Every Runner works under the test's own folder, and leaves no worker there."""
    monkeypatch.chdir(tmp_path)
    yield
    toys.forget_runners()
    for process in multiprocessing.active_children():
        process.terminate()
        process.join()
