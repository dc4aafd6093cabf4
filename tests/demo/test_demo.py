import re
from pathlib import Path
from statistics import mean

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from mmext_omni.demo import __main__ as demo
from tests.support.toys import ROOT, weights

pytestmark = pytest.mark.slow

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
    assert mean(mixed) > mean(alone) + 2


def test_the_demo_reports_both_datasets_before_and_after(capsys, monkeypatch):
    monkeypatch.setattr('sys.argv', ['demo'])
    demo.main()
    report = capsys.readouterr().out.split('ratio.py')[1]
    scores = re.findall(r'(\w+), val +([\d.]+)% before, ([\d.]+)% after', report)
    assert [name for name, _, _ in scores] == ['digits', 'MNIST']
    assert all(float(before) < 25 and float(after) > 70 for _, before, after in scores)
    assert all(
        Path(path).exists() for path in re.findall(r'(?:log|checkpoint) +(.+)', report)
    )


def test_the_two_task_config_resumes_a_model_with_a_head_per_source():
    short = {'train_cfg.max_iters': 20, 'default_hooks.checkpoint.max_keep_ckpts': -1}
    short['default_hooks.checkpoint.interval'] = 10
    heads = dict(_delete_=True, type='DigitClassifier', heads=dict(main=10, mnist=2))
    whole = trained('two_tasks.py', model=heads, **short)
    resumed = trained('two_tasks.py', resume=True, load_from='out/iter_10.pth', **short)
    found = [v for key, v in weights(resumed).items() if 'own_settings' not in key]
    assert found == list(weights(whole).values())
