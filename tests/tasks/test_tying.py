"""Each task runs its own design, on weights that exist once."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import default_collate
from mmengine.model import convert_sync_batchnorm
from mmengine.registry import MODELS
from mmengine.runner import Runner
from torch import nn

from mmext_omni import CheckpointError, ConfigError, eval_history
from mmext_omni.cli import export
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toy_tasks import RUN, Trunk, both_sets, headed, omni, two_sources
from tests.support.toys import (
    PLAIN_SGD,
    ROOT,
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

RELEASED = ROOT / 'tests/fixtures/tasks_2'  # written by 0.2; never write it again
BATCH = default_collate([Rows(6, 'web', noisy=False)[row] for row in range(6)])
OWN = dict(gain=2, norm_eval=True)


@pytest.mark.parametrize('training', [True, False])
def test_a_task_computes_what_its_plain_model_does(training):
    model = net(train(two_sources(), model=omni(headed(**OWN), web=headed(3, gain=3))))
    for name, cfg in dict(main=headed(**OWN), web=headed(3, gain=3)).items():
        task, plain = model.train(training).model_for(name), MODELS.build(cfg)
        plain.train(training).load_state_dict(task.state_dict())
        assert task(**BATCH, mode='loss') == plain(**BATCH, mode='loss')


def test_batchnorm_has_each_tasks_own_mode_and_statistics():
    model = net(train(two_sources(), model=omni(headed(**OWN), web=headed(3))))
    main, web = model.backbone.norm, model.tasks.web.backbone.norm
    assert (main.num_batches_tracked, web.num_batches_tracked) == (0, 4)
    assert main.weight is web.weight
    stored = model.state_dict()['task_norms.web.backbone%2Enorm.running_mean']
    assert stored.equal(web.running_mean) and stored.all()


def test_like_main_gives_a_task_the_main_tasks_settings():
    def run(web, **options):
        model = omni(headed(**OWN), web=web, **options)
        return weights(train(two_sources(), model=model))

    alike, own = run(headed(3, **OWN)), run(headed(3))
    assert run(headed(3), like_main=['web']) == {**alike, 'own_settings.web': 0}
    assert own['backbone.linear.weight'] != alike['backbone.linear.weight']


@MODELS.register_module()
class Buffered(Trunk):
    def __init__(self, gain):
        super().__init__()
        self.register_buffer('saved', torch.rand(()))
        self.register_buffer('derived', torch.tensor(gain), persistent=False)


def test_saved_buffers_are_tied_and_all_tensors_move_with_the_model():
    main, web = (
        dict(headed(), backbone=dict(type='Buffered', gain=gain)) for gain in (1.0, 2.0)
    )
    model = copy.deepcopy(MODELS.build(omni(main, web=web))).double()
    own = model.tasks.web.backbone
    assert own.saved is model.backbone.saved and own.derived == 2
    tensors = [*own.parameters(), own.saved, own.derived, own.norm.running_var]
    assert {tensor.dtype for tensor in tensors} == {torch.float64}


def test_a_conversion_to_syncbn_reaches_every_task():
    model = convert_sync_batchnorm(MODELS.build(omni(web=headed(3, **OWN))).train())
    norm = model.tasks.web.backbone.norm
    assert isinstance(norm, nn.SyncBatchNorm) and norm.affine and not norm.training
    assert norm.weight is model.backbone.norm.weight
    assert any(buffer is norm.running_mean for buffer in model.buffers())


def test_a_task_follows_a_layer_that_a_hook_replaces():
    model = MODELS.build(omni())
    model.backbone.linear = nn.Linear(3, 8)
    with model.serving('web'):
        assert model.tasks.web.backbone.linear.weight is model.backbone.linear.weight


def test_it_resumes_to_the_same_bits():
    assert_resumes_exactly(
        two_sources(6, val_interval=2),
        loader(8),
        model=omni(headed(**OWN), web=headed(3)),
        **both_sets(),
    )


def test_compiled():
    def run(**options):
        model = omni(headed(**OWN), web=headed(3))
        runner = train(two_sources(), model=model, cfg=options, optim_wrapper=PLAIN_SGD)
        return net(runner).state_dict()

    torch.testing.assert_close(run(compile=dict(backend='eager')), run())


def with_checkpointing(with_cp):
    model = omni(headed(with_cp=with_cp), web=headed(3, gain=2, with_cp=with_cp))
    return list(net(train(two_sources(), loader(8), model=model)).parameters())


@pytest.mark.slow
def test_the_toolboxes_with_cp_under_ddp():
    with_cp, without = (on_ranks(with_checkpointing, cp) for cp in ('reentrant', False))
    torch.testing.assert_close(with_cp, without, rtol=0, atol=0)


def refusal_of(path):
    with pytest.raises((ConfigError, CheckpointError)) as refusal:
        Runner.from_cfg(Config.fromfile(path)).train()
    return str(refusal.value)


def paste(line, path='both.py'):
    Path(path).write_text(f'{Path(path).read_text()}\n{line}\n')
    (runner := Runner.from_cfg(Config.fromfile(path))).train()
    return runner


@pytest.mark.parametrize(
    ('task', 'gain'),
    [
        ('web', 2),
        ('dict(web, backbone=dict(gain=5))', 5),
        (repr(headed(3, width=4, gain=6)), 6),
    ],
)
def test_the_line_in_the_refusal_of_other_weights_works_when_pasted(task, gain):
    Config(dict(RUN, model=headed(), work_dir='run')).dump('first.py')
    Config(dict(RUN, model=headed(3, width=4, gain=2))).dump('web.py')
    main = repr(headed(width=8, gain=3))
    Path('both.py').write_text(f"""
_base_ = 'first.py'
web = dict(like='web.py')
tasks = dict(main={main}, web={task})
model = dict(_delete_=True, type='OmniModel', tasks=tasks, shared=['backbone'])
train_cfg = dict(type='OmniIterTrainLoop', max_iters=2, sources=dict(web=web))
""")
    own = net(paste(refusal_of('both.py').splitlines()[-1])).tasks.web.backbone
    assert (own.linear.out_features, own.gain) == (8, gain)


def released_run(name, **options):
    """The config that wrote the fixture, in which the task's own gain was ignored."""
    sources = dict(web=source(8, 'webweb'), more=source(8, 'more'))
    sets = {n: dict(dataloader=source(7, n, noisy=False)) for n in sources}
    model = omni(web=headed(3, gain=2), routes=dict(more='web'))
    settings = dict(
        RUN,
        model=dict(model, separate_norm=['web']) if name == 'separate' else model,
        train_cfg=by_iter(4, val_interval=2, sources=sources),
        train_dataloader=loader(8),
        optim_wrapper=sgd(),
        work_dir='run',
        load_from=shutil.copy(RELEASED / f'{name}.pth', '.'),
        **validation(val_cfg=dict(type='OmniValLoop', sources=sets)),
    )
    Config({**settings, **options}).dump('both.py')
    return json.loads((RELEASED / 'expected.json').read_text())[name]


@pytest.mark.parametrize('name', ['common', 'separate'])
def test_a_checkpoint_of_0_2_is_refused_until_it_runs_as_it_did(name):
    expected = released_run(name, resume=True)
    message = refusal_of('both.py')
    assert "'web' ran its backbone with the main task's settings" in message
    assert 'gain is 2 here, and 1 in the main task' in message
    with pytest.raises(CheckpointError, match='like_main'):
        Runner.from_cfg(Config.fromfile('both.py')).val()

    line = message.splitlines()[-1]
    assert line.replace('web', 'seg') in (ROOT / 'CHANGELOG.md').read_text()
    parameters = {k: v.tolist() for k, v in paste(line).model.named_parameters()}
    torch.testing.assert_close(parameters, expected['parameters'], rtol=0, atol=1e-6)
    runner = Runner.from_cfg(Config.fromfile('both.py'))
    assert runner.val() == pytest.approx(expected['metrics'])
    assert 'keys in source' not in log_of(runner)


def test_its_export_needs_that_line_too(capsys):
    released_run('common')
    argv = ['both.py', 'common.pth', '--out', 'out', '--task', 'web']
    with pytest.raises(SystemExit):
        export.main(argv)
    assert '--cfg-options model.like_main=[web]' in capsys.readouterr().err
    export.main([*argv, '--cfg-options', 'model.like_main=[web]'])
    assert Config.fromfile('out/config.py').model.backbone.get('gain', 1) == 1


def test_a_new_run_may_start_from_it_with_a_warning():
    released_run('common')
    runner = paste('')
    assert "ran its backbone with the main task's settings" in log_of(runner)
    assert weights(runner)['own_settings.web'] == 1 and eval_history(runner)


def test_a_task_that_was_configured_like_main_needs_no_line():
    expected = released_run('common', model=omni(routes=dict(more='web')))
    metrics = Runner.from_cfg(Config.fromfile('both.py')).val()
    assert metrics == pytest.approx(expected['metrics'])


def test_weights_of_a_tasks_own_design_are_refused_under_like_main():
    model = omni(web=headed(3, gain=2))
    torch.save(net(train(two_sources(), model=model)).state_dict(), 'own.pth')
    runner = make_runner(None, model=dict(model, like_main='web'), load_from='own.pth')
    with pytest.raises(CheckpointError, match=r"its own settings(.|\n)*'\] = \[\]"):
        runner.load_or_resume()


def test_a_hook_may_load_just_the_norm_layers():
    """As mmdet's `SyncNormHook` does before each validation."""
    model = MODELS.build(omni(web=headed(3, gain=2)))
    model.tasks.web.own_norm = nn.BatchNorm1d(2)
    state = {key: one for key, one in model.state_dict().items() if 'norm' in key}
    missing, _ = model.load_state_dict(state, strict=False)
    assert 'backbone.linear.weight' in missing and 'own_settings.web' not in missing


@pytest.mark.parametrize('stage', ['train', 'val'])
def test_the_exported_tasks_start_a_model_with_their_own_statistics(stage):
    model = omni(web=headed(3, gain=2))
    Config(dict(RUN, model=model, train_cfg=two_sources(), work_dir='run')).dump('a.py')
    (whole := Runner.from_cfg(Config.fromfile('a.py'))).train()
    for task in ('main', 'web'):
        export.main(['a.py', 'run/iter_4.pth', '--out', task, '--task', task])
    model['tasks']['web']['load_from'], found = 'web/model.pth', {}
    note = Do(**{f'before_{stage}': lambda runner: found.update(weights(runner))})
    options = dict(model=model, load_from='main/model.pth', **both_sets())
    getattr(make_runner(two_sources(), hooks=[note], **options), stage)()
    assert found == weights(whole)
