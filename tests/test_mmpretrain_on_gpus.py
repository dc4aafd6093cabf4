"""mmpretrain's ResNet-18, narrowed, with all that a GPU adds turned on."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.runner import Runner

from mmext_omni import eval_history
from tests.support.processes import on_ranks
from tests.support.sharded_runs import assert_same, stored
from tests.support.toolboxes.configs import narrowed
from tests.support.toys import needs_gpu

pytest.importorskip('mmpretrain')
pytestmark = [needs_gpu, pytest.mark.slow]


def run(work_dir, prefetch=True, **options):
    cfg = Config.fromfile('resnet.py')
    cfg.train_cfg.device_prefetch = prefetch
    cfg.update(work_dir=work_dir, launcher='pytorch', **options)
    (runner := Runner.from_cfg(cfg)).train()
    barrier()
    return [record['metrics'] for record in eval_history(runner)]


def three_runs():
    scores = run('whole')
    assert run('resumed', resume=True, load_from='whole/iter_5.pth') == scores
    assert run('unprefetched', prefetch=False) == scores


@pytest.mark.parametrize(
    'mix',
    [dict(type='RatioMix'), dict(type='JointMix', combine='sum'), dict(type='AutoMix')],
    ids=lambda mix: mix['type'],
)
def test_with_deterministic_kernels_resume_and_prefetch_change_no_bit(mix, monkeypatch):
    monkeypatch.setenv('CUBLAS_WORKSPACE_CONFIG', ':4096:8')
    cfg = narrowed('resnet')
    cfg.custom_imports.imports = ['mmext_omni']
    cfg.randomness.deterministic = True
    cfg.model.backbone.drop_path_rate = 0.2  # which draws on the GPU
    # The scale changes at most steps, so a resume must bring it back.
    scale = dict(init_scale=2.0, growth_interval=2)
    cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale=scale)
    cfg.train_cfg.mix, cfg.train_cfg.epoch_length = mix, 4
    cfg.train_dataloader.update(
        batch_size=4, drop_last=True, num_workers=2, pin_memory=True
    )
    cfg.default_hooks.checkpoint.background = True
    cfg.dump('resnet.py')
    on_ranks(three_runs, world_size=min(torch.cuda.device_count(), 2), backend='nccl')

    last = Path(Path('whole/last_checkpoint').read_text()).name
    assert stored(f'whole/{last}')['optimizer']['loss_scaler']['scale'] > 2
    assert_same(f'whole/{last}', f'resumed/{last}')
    assert_same(f'whole/{last}', f'unprefetched/{last}')
    with pytest.raises(AssertionError, match='not equal'):
        assert_same(f'whole/{last}', 'whole/iter_5.pth')
