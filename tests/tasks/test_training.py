"""Several tasks train as the plain models would, on parts that exist once."""

import copy

import pytest
import torch
from mmengine.dataset import default_collate
from mmengine.hooks import EMAHook
from mmengine.registry import MODELS
from torch import nn

from mmext_omni import eval_history
from tests.support.previews import assert_dry_equals_real, config
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toy_tasks import MIXES, both_sets, headed, omni, two_sources
from tests.support.toys import (
    Do,
    Rows,
    by_iter,
    loader,
    log_of,
    make_runner,
    net,
    sgd,
    source,
    train,
    validation,
    weights,
)

NORMAL = dict(type='Normal', layer='Linear', std=0.5)
DECAYING = dict(optimizer=dict(type='SGD', lr=0.05, momentum=0.9, weight_decay=0.1))


def test_with_one_task_it_reaches_the_plain_models_bits():
    def run(model):
        runner = train(
            two_sources(val_interval=2),
            hooks=[dict(type='EMAHook', momentum=0.3)],
            model=model,
            optim_wrapper=dict(DECAYING, paramwise_cfg=dict(norm_decay_mult=0)),
            **both_sets(),
        )
        return weights(runner), eval_history(runner)

    plain = headed(init_cfg=NORMAL)
    assert run(dict(type='OmniModel', tasks=dict(main=plain))) == run(plain)


def test_each_source_and_set_goes_to_its_task():
    sources = dict(web=source(4, 'web'), more=source(4, 'more'), other=source(4, 'o'))
    runner = train(
        by_iter(1, sources=sources), model=omni(routes=dict(more='web')), **both_sets()
    )
    model = net(runner)
    assert [step.source for step in model.seen] == ['main', 'other']
    assert [step.source for step in model.tasks.web.seen] == ['web', 'more']
    assert "Task 'web': Headed of mmengine, trained on web, more" in log_of(runner)
    batch = default_collate([Rows(7, 'webweb', noisy=False)[row] for row in range(7)])
    with model.serving('web'):
        errors = [one['error'] for one in model.tasks.web.origin.val_step(batch)]
    metrics = eval_history(runner)[-1]['metrics']
    assert metrics['web/error'] == pytest.approx(sum(errors) / 7)


def test_a_shared_parameter_exists_once_under_the_main_tasks_name():
    runner = train(
        two_sources(),
        hooks=[ema := EMAHook()],
        checkpoint=dict(type='CheckpointHook', by_epoch=False),
        model=omni(),
        optim_wrapper=sgd(
            paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0)))
        ),
    )
    stored = torch.load(f'{runner.work_dir}/iter_4.pth', weights_only=False)
    own = ['tasks.web.scale', 'tasks.web.head.weight', 'tasks.web.head.bias']
    statistics = 'running_mean', 'running_var', 'num_batches_tracked'
    own += [f'task_norms.web.backbone%2Enorm.{name}' for name in statistics]
    own += ['own_settings.web']
    keys = [*MODELS.build(headed()).state_dict(), *own]
    assert list(stored['state_dict']) == list(ema.ema_model.module.state_dict()) == keys
    rates = [group['lr'] for group in runner.optim_wrapper.optimizer.param_groups]
    assert rates == [0.05, *[0] * 4, *[0.05] * 5]
    for model in (net(runner), ema.ema_model.module):
        assert model.tasks.web.backbone.linear.weight is model.backbone.linear.weight


def test_each_task_is_initialised_by_its_own_rules_and_leaves_the_others_alone():
    def initial(model):
        runner = make_runner(None, model=model)
        runner.model.init_weights()
        return weights(runner)

    constant = dict(type='Constant', layer='Linear', val=7)
    alone = initial(headed(init_cfg=NORMAL))
    both = initial(omni(headed(init_cfg=NORMAL), web=headed(init_cfg=constant)))
    assert {key: both[key] for key in alone} == alone
    assert both['tasks.web.head.weight'] == [[7] * 8] * 2


def test_hooks_read_and_write_the_main_tasks_attributes():
    model = MODELS.build(omni())
    model.factors, model.head = dict(main=2), nn.Linear(8, 5)
    assert model.origin.factors == dict(main=2)
    assert model.origin.head is dict(model.named_children())['head'] is model.head
    assert not hasattr(model, 'module')


def test_syncbn_is_reverted_in_every_task_even_if_it_is_itself_what_is_shared():
    model = omni(
        headed(norm='SyncBN'), web=headed(norm='SyncBN'), shared='backbone.norm'
    )
    model = net(train(two_sources(), model=model))
    web = model.tasks.web.backbone
    assert web.norm.weight is model.backbone.norm.weight
    assert web.linear.weight is not model.backbone.linear.weight
    assert not isinstance(web.norm, nn.SyncBatchNorm)
    assert web.norm.num_batches_tracked == 4


def heads_by_window():
    """For each optimizer step: its sources, and the heads that it moved."""
    notes, last = [], {}

    def note(runner):
        model = net(runner)
        now = dict(main=model.head, web=model.tasks.web.head)
        now = {name: head.weight.tolist() for name, head in now.items()}
        if last and runner.iter % 2:
            fed = {s.source for m in (model, model.tasks.web) for s in m.seen}
            notes.append((fed, {name for name in now if now[name] != last[name]}))
            model.seen.clear(), model.tasks.web.seen.clear()
        last.update(now)

    runner = train(
        two_sources(24, mix=MIXES['weighted']),
        loader(8),
        hooks=[Do(after_train_iter=note)],
        model=omni(),
        optim_wrapper=dict(DECAYING, accumulative_counts=2),
    )
    return notes, [value.tolist() for value in runner.model.parameters()]


@pytest.mark.parametrize('ranks', [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_head_moves_only_in_steps_that_it_took_part_in(ranks):
    outcomes = on_ranks(heads_by_window) if ranks > 1 else [heads_by_window()]
    notes, _ = outcomes[0]
    assert all(fed == moved for fed, moved in notes)
    assert len({frozenset(fed) for fed, _ in notes}) == 3
    assert outcomes[0] == outcomes[-1]


def trained_on_global_batches(mix, batch_size):
    runner = train(
        two_sources(6, mix=mix, web=dict(noisy=False, batch_size=batch_size // 2)),
        loader(12, noisy=False, batch_size=batch_size),
        model=omni(headed(norm='none'), web=headed(3, norm='none')),
        optim_wrapper=dict(DECAYING, accumulative_counts=2),
    )
    return net(runner).state_dict()


@pytest.mark.slow
@pytest.mark.parametrize('mix', MIXES)
def test_two_ranks_with_accumulation_equal_one_with_twice_the_batch(mix):
    alone = trained_on_global_batches(MIXES[mix], 4)
    for state in on_ranks(trained_on_global_batches, MIXES[mix], 2):
        torch.testing.assert_close(state, alone)


@pytest.mark.parametrize('mix', MIXES)
def test_it_resumes_to_the_same_bits(mix):
    assert_resumes_exactly(
        two_sources(6, mix=MIXES[mix], val_interval=2),
        loader(8),
        accumulate=2,
        model=omni(separate_norm=['web']),
        **both_sets(),
    )


def test_the_preview_draws_its_groups():
    groups = dict(backbone=dict(lr_mult=0.1), **{'tasks.web': dict(lr_mult=2)})
    cfg = config(
        model=omni(),
        train_dataloader=loader(8),
        train_cfg=two_sources(8),
        param_scheduler=dict(type='CosineAnnealingLR', by_epoch=False),
        optim_wrapper=sgd(paramwise_cfg=dict(custom_keys=groups)),
    )
    assert list(assert_dry_equals_real(cfg).curves) == [
        'scale, head',
        'backbone',
        'tasks',
    ]


def statistics(module):
    return [buffer.tolist() for buffer in module.buffers()]


@pytest.mark.parametrize('with_cp', [False, True])
@pytest.mark.parametrize('tasks', [1, 2])
def test_separate_statistics_are_those_of_that_source_alone(tasks, with_cp):
    still = dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0)))
    plain = headed(with_cp=with_cp)
    model = omni(plain, web=plain, separate_norm=['web'])
    if tasks == 1:
        model.update(tasks=dict(main=plain), shared=[])
    both = net(runner := train(two_sources(), model=model, **still, **both_sets()))
    main_only = net(alone := train(by_iter(4), model=plain, **still, **validation()))
    assert statistics(both.backbone) == statistics(main_only.backbone)
    metrics = eval_history(runner)[-1]['metrics']
    assert metrics['error'] == eval_history(alone)[-1]['metrics']['error']

    web, webs = copy.deepcopy(main_only), both.model_for('web')
    web.load_state_dict(webs.state_dict())
    web.backbone.norm.reset_running_stats()
    for step in (step for step in webs.seen if step.source == 'web'):
        batch = default_collate([Rows(8, 'webweb', noisy=False)[r] for r in step.rows])
        batch['inputs'] += torch.tensor(step.noise, dtype=torch.float32)[:, None] / 10
        web.train()(**batch, mode='loss')['loss'].backward()
    torch.testing.assert_close(statistics(both.norms.web), statistics(web.backbone))
    batch = default_collate([Rows(7, 'webweb', noisy=False)[row] for row in range(7)])
    errors = [one['error'] for one in web.eval().val_step(batch)]
    assert metrics['web/error'] == pytest.approx(sum(errors) / 7, rel=1e-4)


def test_a_set_with_no_source_of_its_name_has_the_statistics_of_its_tasks():
    web = dict(dataloader=source(7, 'webweb', noisy=False))
    main = dict(dataloader=source(5, 'val', noisy=False))
    sets = dict(type='OmniValLoop', sources=dict(web=web, held_out=web, other=main))
    model = omni(separate_norm=['web', 'main'], routes=dict(held_out='web'))
    runner = train(two_sources(), model=model, **validation(val_cfg=sets))
    metrics = eval_history(runner)[-1]['metrics']
    assert metrics['held_out/error'] == metrics['web/error']
    assert metrics['other/error'] == metrics['error']
