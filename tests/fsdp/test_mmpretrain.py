"""mmpretrain's own configs, narrowed. `make test-sharding` installs what they need."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.runner import Runner

from mmext_omni import ConfigError, eval_history
from mmext_omni.cli import export
from mmext_omni.cli import test as test_command
from tests.support.processes import on_ranks
from tests.support.sharded_runs import DDP, assert_same, needs_fsdp, stored
from tests.support.toolboxes.configs import every_dict, narrowed
from tests.support.toolboxes.data import write_folders

mmpretrain = pytest.importorskip('mmpretrain')
pytestmark = [needs_fsdp, pytest.mark.slow]
FSDP = dict(type='OmniFSDP', shard=['TransformerEncoderLayer'])


def vit(two_tasks):
    cfg = Config.fromfile('base.py')
    sizes = dict(scale=32, crop_size=32, img_size=32, batch_size=2, num_classes=3)
    sizes.update(num_workers=0, persistent_workers=False, in_channels=24, hidden_dim=16)
    for part in every_dict(dict(cfg)):
        part.update({key: sizes[key] for key in sizes.keys() & part.keys()})
    cfg.model.backbone.arch = dict(
        embed_dims=24, num_layers=2, num_heads=2, feedforward_channels=50
    )
    for split in ('train', 'val'):
        loader = cfg[f'{split}_dataloader']
        loader.dataset.update(type='CustomDataset', data_root=f'data/{split}')
        del loader.dataset.split
        loader.collate_fn = dict(type='default_collate')
    cfg.val_evaluator = dict(type='Accuracy')
    cfg.update(test_cfg=None, test_dataloader=None, test_evaluator=None)
    cfg.param_scheduler = dict(type='LinearLR', by_epoch=False, end=4)
    # Adam would magnify the rounding in the keys' bias, whose true gradient is zero.
    cfg.optim_wrapper.optimizer.eps = 1e-4
    cfg.optim_wrapper.accumulative_counts = 2

    labels = 'own' if two_tasks else 'by_name'
    web = dict(like='main', labels=labels)
    cfg.train_cfg = dict(
        type='OmniIterTrainLoop',
        max_iters=8,
        val_interval=4,
        sources=dict(web=dict(web, dataset=dict(data_root='data/web/train'))),
    )
    web = dict(web, dataloader=dict(dataset=dict(data_root='data/web/val')))
    cfg.val_cfg = dict(type='OmniValLoop', sources=dict(web=web))
    if two_tasks:
        tasks = dict(main=cfg.model, web=dict(like='main'))
        cfg.model = dict(type='OmniModel', tasks=tasks, shared=['backbone'])
    cfg.default_hooks.checkpoint = dict(
        type='OmniCheckpointHook', by_epoch=False, interval=4, background=True
    )
    cfg.update(randomness=dict(seed=0), launcher='pytorch')
    return cfg


def three_runs(two_tasks):
    def run(work_dir, wrapper, **options):
        cfg = vit(two_tasks)
        cfg.update(work_dir=work_dir, model_wrapper_cfg=dict(wrapper), **options)
        (runner := Runner.from_cfg(cfg)).train()
        barrier()
        return [record['metrics'] for record in eval_history(runner)]

    scores = run('fsdp', FSDP)
    assert Path('fsdp/iter_8.pth').is_dir()
    assert run('resumed', FSDP, resume=True, load_from='fsdp/iter_4.pth') == scores
    assert run('ddp', DDP) == scores
    return scores[-1]


@pytest.mark.parametrize(('ranks', 'two_tasks'), [(2, False), (3, True)])
def test_it_trains_as_under_ddp_resumes_and_is_exported(ranks, two_tasks, capsys):
    write_folders()
    Path('base.py').write_text(
        "_base_ = 'mmpretrain::vision_transformer/vit-base-p16_64xb64_in1k.py'"
    )
    scores, *_ = on_ranks(three_runs, two_tasks, world_size=ranks)
    assert_same('fsdp/iter_8.pth', 'resumed/iter_8.pth')
    assert_same('fsdp/iter_8.pth', 'ddp/iter_8.pth', atol=1e-5)
    with pytest.raises(AssertionError, match='not close'):
        assert_same('fsdp/iter_8.pth', 'fsdp/iter_4.pth', atol=1e-3)

    arguments = ['fsdp/base.py', 'fsdp/iter_8.pth']
    test_command.main([*arguments, '--val', '--work-dir', 'tested'])
    top1 = scores['web/accuracy/top1']
    assert f'web/accuracy/top1: {top1:.4f}' in capsys.readouterr().out
    export.main([*arguments, '--out', 'out'])
    exported = mmpretrain.get_model('out/config.py', 'out/model.pth').state_dict()
    whole = stored('fsdp/iter_8.pth')['state_dict']
    torch.testing.assert_close(
        exported, {k: whole[k] for k in exported}, rtol=0, atol=0
    )


def with_precise_statistics():
    for name, wrapper in dict(fsdp=dict(FSDP, shard='BasicBlock'), ddp=DDP).items():
        cfg = Config.fromfile('resnet.py')
        cfg.update(work_dir=name, launcher='pytorch', model_wrapper_cfg=dict(wrapper))
        Runner.from_cfg(cfg).train()
    cfg.model_wrapper_cfg, cfg.work_dir = dict(FSDP, shard='BasicBlock'), 'lars'
    cfg.optim_wrapper.optimizer = dict(type='LARS', lr=0.1)
    with pytest.raises(ConfigError, match='LARS, which moves a sharded parameter'):
        Runner.from_cfg(cfg).train()


def test_resnet_with_precise_bn_equals_ddp_and_lars_is_refused():
    cfg = narrowed('resnet')
    cfg.pop('custom_imports')
    cfg.train_dataloader.drop_last = True  # BatchNorm cannot take one row
    cfg.dump('resnet.py')
    on_ranks(with_precise_statistics)
    assert_same('fsdp/iter_4.pth', 'ddp/iter_4.pth', atol=1e-5)
