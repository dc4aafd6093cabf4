"""The toolboxes' batches, through workers."""

import pytest
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader

from mmext_omni import build_dataloader
from tests.support.batches import facts
from tests.support.toolboxes.configs import MODELS, narrowed
from tests.support.toolboxes.running import runner_of
from tests.support.toys import weights


def unwrapped(value):
    """With mmdet's boxes and masks opened, which do not compare by value."""
    if isinstance(value, BaseDataElement):
        return type(value), unwrapped(dict(sorted(value.all_items())))
    if isinstance(value, dict):
        return {key: unwrapped(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), list(map(unwrapped, value))
    is_toolboxes = type(value).__module__.startswith('mmdet')
    return (type(value), unwrapped(vars(value))) if is_toolboxes else value


@pytest.mark.parametrize('name', ['rtmdet', 'soft_teacher', 'deeplabv3', 'rtmpose'])
def test_data_samples_arrive_as_from_a_stock_loader(name):
    init_default_scope(MODELS[name][0])
    made = Runner.build_dataloader(narrowed(name).train_dataloader)
    samples = [made.dataset[row] for row in range(4)]
    ours = build_dataloader(samples, 2, 1, shuffle=False, collate_fn=made.collate_fn)
    stock = DataLoader(samples, 2, num_workers=1, collate_fn=made.collate_fn)
    assert facts(unwrapped(list(ours))) == facts(unwrapped(list(stock)))


@pytest.mark.slow
def test_cached_mosaic_in_several_workers_repeats_to_the_bit():
    def run():
        cfg = narrowed('rtmdet')
        cfg.train_dataloader.update(num_workers=3, persistent_workers=True)
        cfg.train_cfg.update(max_epochs=3, val_interval=9)
        cfg.custom_hooks = []
        (runner := runner_of(cfg)).train()
        return weights(runner)

    assert run() == run()
