import weakref
from pathlib import Path

import pytest
import torch
from mmengine.dist import barrier

from mmext_omni import eval_history
from tests.support.processes import on_ranks
from tests.support.sharded_runs import (
    DDP,
    FSDP,
    assert_same,
    demanding,
    needs_fsdp,
    stored,
    trained,
)
from tests.support.toy_tasks import MIXES, headed, omni
from tests.support.toys import (
    Do,
    ManyBatchNet,
    Net,
    logged,
    needs_gpu,
    net,
    sgd,
    validation,
)

pytestmark = [needs_fsdp, pytest.mark.slow]


def scores(runner):
    return [record['metrics'] for record in eval_history(runner)]


def assert_as_ddp(name, wrapper=FSDP, **options):
    ours, theirs = (
        trained(kind, f'{name}{number}', **options)
        for number, kind in enumerate([wrapper, DDP])
    )
    barrier()
    assert Path(f'{name}0/iter_8.pth').is_dir()
    assert_same(f'{name}0/iter_8.pth', f'{name}1/iter_8.pth', atol=2e-6)
    torch.testing.assert_close(scores(ours), scores(theirs), rtol=0, atol=1e-5)
    norms = [logged(runner, 'grad_norm') for runner in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and max(norms[0]) > 0.1
    return ours


def every_mix():
    for mix in MIXES:
        assert_as_ddp(mix, mix=mix)
    for combine, model in dict(
        concat=Net, tuple=ManyBatchNet, dict=ManyBatchNet
    ).items():
        mix, wrapper = (
            dict(type='JointMix', combine=combine),
            dict(FSDP, shard='Linear'),
        )
        assert_as_ddp(combine, wrapper, mix=mix, model=dict(type=model))


@pytest.mark.parametrize('ranks', [2, 3])
def test_it_trains_to_the_weights_of_ddp_in_every_mix(ranks):
    on_ranks(every_mix, world_size=ranks)


def other_models():
    norms = omni(headed(with_cp=True), web=headed(3, gain=2), separate_norm=['web'])
    # Not Adam, which magnifies the rounding in the gradient of a bias before a norm.
    optim_wrapper = sgd(clip_grad=dict(max_norm=0.1))
    assert_as_ddp('norms', model=norms, batch=4, optim_wrapper=optim_wrapper)
    frozen = omni(headed(frozen=True, norm='none'), web=headed(3, norm='none'))
    kept = dict(FSDP, shard=['Linear'], reshard_after_forward=False)
    assert_as_ddp('frozen', kept, model=frozen)


def test_separate_statistics_checkpointing_and_frozen_parts():
    on_ranks(other_models)


def touch_state():
    """As mmdet's `SyncNormHook` does, and a script that tests its best checkpoint."""

    def reload(runner):
        net(runner).load_state_dict(net(runner).state_dict())

    runner = assert_as_ddp('run', hooks=[Do(before_val_epoch=reload)])
    runner.load_checkpoint('run0/iter_4.pth')
    now = net(runner).state_dict()
    for key, expected in stored('run0/iter_4.pth')['state_dict'].items():
        whole = now[key] if 'own_settings' in key else now[key].full_tensor()
        assert whole.flatten().equal(expected.flatten()), key
    assert runner.val() == scores(runner)[0]


def test_weights_can_be_read_and_loaded_once_they_are_sharded():
    on_ranks(touch_state, world_size=3)


def unequal_shares():
    """Of 2 rows, the third rank has none. The hook evaluates before any training."""
    hook = dict(
        type='OmniEvalHook', name='x', initial=True, interval=3, compute_loss=True
    )
    for number, val_cfg in enumerate([dict(type='OmniValLoop'), {}]):
        sets = validation(2 if val_cfg else 7, val_cfg)
        runner = assert_as_ddp(f'sets{number}', hooks=[hook], **sets)
        assert scores(runner)[-1]['count'] == (2 if val_cfg else 7)
        assert runner.val() == scores(runner)[-2]


def test_evaluation_with_unequal_shares_counts_each_sample_once():
    on_ranks(unequal_shares, world_size=3)


def held():
    runner = demanding(
        FSDP, 'run', model=omni(headed(30, width=300), web=headed(30, width=300))
    )
    former = [weakref.ref(one) for one in runner.model.parameters()]
    runner.train()
    state = runner.optim_wrapper.optimizer.state
    tensors = [t for p in state for t in (p, state[p]['exp_avg'])]
    assert len(state) == len(former) and not any(one() is not None for one in former)
    return sum(t.to_local().numel() for t in tensors) / sum(t.numel() for t in tensors)


def test_each_rank_holds_its_share():
    assert on_ranks(held, world_size=3) == pytest.approx([1 / 3] * 3, abs=0.001)


def mixed_precision():
    runner, kinds = demanding(dict(FSDP, param_dtype='bfloat16'), 'mixed'), set()
    trunk = runner.model.module.backbone
    trunk.linear.register_forward_hook(lambda layer, *_: kinds.add(layer.weight.dtype))
    runner.train()
    exact = trained(FSDP, 'exact')
    barrier()
    assert kinds == {torch.bfloat16}
    weights = stored('mixed/iter_8.pth')['state_dict']
    assert {one.dtype for one in weights.values()} == {torch.float32}
    torch.testing.assert_close(scores(runner), scores(exact), rtol=0, atol=0.03)

    with_norms = dict(model=omni(), optim_wrapper=sgd(), batch=6)
    runner, noise = demanding(dict(FSDP, param_dtype='bfloat16'), 'a', **with_norms), []
    runner.model.module.origin.register_forward_pre_hook(
        lambda _, args, inputs: noise.append(inputs['noise'].dtype), with_kwargs=True
    )
    runner.train()
    assert set(noise) == {torch.float64}  # as a target would arrive
    exact = trained(FSDP, 'b', **with_norms)
    torch.testing.assert_close(scores(runner), scores(exact), rtol=0, atol=0.03)


def test_mixed_precision():
    on_ranks(mixed_precision)


def on_a_gpu():
    amp = dict(type='AmpOptimWrapper', optimizer=dict(type='AdamW', lr=0.01))
    for name, options in dict(amp=dict(optim_wrapper=amp), plain={}).items():
        trained(FSDP, name, saver=dict(background=True), **options)
        start = dict(resume=True, load_from=f'{name}/iter_4.pth')
        trained(FSDP, f'{name}_resumed', **start, **options)
        assert_same(f'{name}/iter_8.pth', f'{name}_resumed/iter_8.pth', atol=1e-5)
    mixed_precision()


@needs_gpu
def test_on_gpus():
    on_ranks(on_a_gpu, world_size=min(torch.cuda.device_count(), 2), backend='nccl')
