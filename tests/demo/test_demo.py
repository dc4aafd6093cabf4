from statistics import mean

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from ..toys import ROOT

CONFIGS = ROOT / 'configs' / 'demo'


def trained(name, **options):
    cfg = Config.fromfile(CONFIGS / name)
    cfg.merge_from_dict({'work_dir': 'out', **options})
    runner = Runner.from_cfg(cfg)
    runner.train()
    return runner


@pytest.mark.parametrize('name', sorted(path.name for path in CONFIGS.glob('*.py')))
def test_each_config_learns(name):
    assert trained(name, **{'train_cfg.max_iters': 80}).test()['accuracy'] > 50


def test_the_mixed_config_beats_target_only_at_equal_steps():
    def accuracy(name, seed):
        options = {'randomness.seed': seed, 'train_dataloader.dataset.draw': seed}
        runner = trained(name, **options)
        assert runner.train_loop.steps == 800
        return runner.test()['accuracy']

    alone = [accuracy('target_only.py', seed) for seed in range(5)]
    mixed = [accuracy('ratio.py', seed) for seed in range(5)]
    print(alone, mixed)
    assert mean(mixed) > mean(alone) + 2
