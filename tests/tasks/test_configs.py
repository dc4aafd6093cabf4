"""Tasks from config files and checkpoints, and what is refused before training."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS, MODELS
from mmengine.runner import Runner
from torch import nn

from mmext_omni import CheckpointError, ConfigError, OmniModel, eval_history
from mmext_omni.cli import train as train_command
from tests.support.processes import on_ranks
from tests.support.toy_tasks import RUN, both_sets, headed, omni, two_sources
from tests.support.toys import (
    Do,
    by_iter,
    loader,
    log_of,
    make_runner,
    net,
    source,
    train,
    validation,
    weights,
)

IMAGES = dict(type='ImgDataPreprocessor', mean=[1, 2, 3], std=[1, 1, 1])


def run_file(path, **options):
    cfg = Config.fromfile(path)
    cfg.merge_from_dict({'work_dir': 'run', **options})
    (runner := Runner.from_cfg(cfg)).train()
    return runner


def write_configs(tasks):
    Path('configs').mkdir()
    Config(dict(RUN, model=headed())).dump('configs/first.py')
    web = dict(RUN, model=headed(3), train_dataloader=loader(6, 'web'))
    Config(web).dump('configs/web.py')
    Path('configs/both.py').write_text(f"""
_base_ = 'first.py'
web = dict(like='web.py')
model = dict(_delete_=True, type='OmniModel', tasks={tasks}, shared=['backbone'])
train_cfg = dict(
    type='OmniIterTrainLoop', max_iters=4, sources=dict(web=web, extra=dict(like='web'))
)
default_hooks = dict(checkpoint=dict(interval=2))
""")


@pytest.mark.parametrize('main', ['main', 'zebra'])
def test_files_beside_the_config_and_a_resume_from_its_sorted_dump(main):
    write_configs(
        f"dict({main}=_base_.model, web=web, extra=dict(like='web', classes=5))"
    )
    whole = run_file('configs/both.py')
    heads = [net(whole).head, net(whole).tasks.web.head, net(whole).tasks.extra.head]
    assert [head.out_features for head in heads] == [2, 3, 5]
    resumed = run_file('run/both.py', resume=True, load_from='run/iter_2.pth')
    assert weights(resumed) == weights(whole)


def test_no_validate_drops_the_routes_of_its_sets_but_not_a_misspelt_one():
    write_configs('dict(main=_base_.model, web=web)')
    argv = [
        'configs/both.py',
        '--no-validate',
        '--cfg-options',
        'model.routes.held=web',
    ]
    argv += ['val_cfg.sources.held.like=main', 'train_cfg.sources.extra.like=main']
    train_command.main([*argv, '--work-dir', 'run'])
    assert Config.fromfile('run/both.py').model.routes == {}
    with pytest.raises(ConfigError, match="routes names 'extar'"):
        train_command.main([*argv, 'model.routes.extar=web', '--traceback'])


def test_other_keys_change_the_main_task_and_its_copies():
    model = MODELS.build(omni(web=dict(like='main'), backbone=dict(width=5)))
    assert model.head.in_features == model.tasks.web.head.in_features == 5


def test_a_preprocessor_in_the_model_changes_mains_and_one_beside_it_does_not():
    def mean(model, **options):
        runner = make_runner(None, model=model, **options)
        return runner.model.data_preprocessor.mean.flatten().tolist()

    main, other = dict(headed(), data_preprocessor=IMAGES), dict(mean=[7, 8, 9])
    assert mean(omni(main, data_preprocessor=other)) == [7, 8, 9]
    beside = dict(data_preprocessor=dict(IMAGES, **other))
    assert mean(omni(main), cfg=beside, **beside) == [1, 2, 3]


@pytest.mark.parametrize('options', [{}, {'model.backbone.width': 6}])
def test_without_delete_the_changes_to_the_main_task_hold(options):
    write_configs('dict(main=main, web=web)')
    text = Path('configs/both.py').read_text().replace('_delete_=True, ', '')
    own = "main = dict(_base_.model, classes=5, backbone=dict(type='Trunk'))\nweb ="
    Path('configs/both.py').write_text(text.replace('web =', own, 1))
    Path('configs/child.py').write_text("_base_ = 'both.py'")
    options = options and {**options, 'model.tasks.web.backbone.width': 6}
    whole = run_file('configs/child.py', **options)
    assert net(whole).head.out_features == 5
    assert (net(whole).head.in_features == 6) == bool(options)
    resumed = run_file('run/child.py', resume=True, load_from='run/iter_2.pth')
    assert weights(resumed) == weights(whole)
    assert 'has changed' not in log_of(resumed)


def test_such_keys_are_refused_in_a_lazy_import_config():
    Path('lazy.py').write_text(
        'from mmext_omni import OmniModel\n'
        f'model = {headed()!r}\n'
        f'model.update(type=OmniModel, tasks=dict(main={headed(gain=2)!r}))\n'
        "work_dir = 'run'"
    )
    with pytest.raises(ConfigError, match='model.backbone would override the main'):
        Runner.from_cfg(Config.fromfile('lazy.py'))


def test_a_task_starts_from_the_load_from_of_its_file():
    state = {key: one + 1 for key, one in MODELS.build(headed(3)).state_dict().items()}
    torch.save(state, 'web.pth')
    Config(dict(model=headed(3), load_from='web.pth')).dump('web.py')
    for own, is_loaded in [({}, True), (dict(load_from=None), False)]:
        model = MODELS.build(omni(web=dict(like='web.py', **own)))
        model.init_weights()
        assert model.tasks.web.head.weight.equal(state['head.weight']) == is_loaded


def test_a_tasks_own_checkpoint_may_be_in_the_work_dir_and_gone_at_a_restart():
    options = dict(
        work_dir='run', checkpoint=dict(type='CheckpointHook', by_epoch=False)
    )
    train(by_iter(2), model=headed(3), **options)
    Config(dict(model=headed(3), load_from='run/iter_2.pth')).dump('web.py')
    whole = train(two_sources(), model=omni(web=dict(like='web.py')), **options)
    Path('run/iter_2.pth').unlink()
    resumed = train(
        two_sources(), model=omni(web=dict(like='web.py')), resume=True, **options
    )
    assert weights(resumed) == weights(whole)


@pytest.mark.parametrize('main', [True, False])
def test_only_the_main_task_freezes_what_is_shared(main):
    tasks = dict(main=headed(frozen=main), web=headed(frozen=not main))
    runner = train(two_sources(), model=omni(**tasks, shared=['backbone.linear']))
    assert net(runner).backbone.linear.weight.requires_grad != main


def test_a_copy_of_a_tasks_file_that_goes_to_another_task_is_refused():
    write_configs('dict(main=_base_.model, web=web)')
    message = "'extra'.*like 'web.py', which belongs to task 'web', but is routed to"
    with pytest.raises(ConfigError, match=message):
        run_file('configs/both.py', **{'train_cfg.sources.extra.like': 'web.py'})


def test_built_models_and_any_name():
    tasks = {name: MODELS.build(headed()) for name in ('first', 'train', 'v1.0')}
    model = OmniModel(tasks, shared=['backbone'], separate_norm=['v1.0'])
    sources = {name: source(4, name) for name in ('train', 'v1.0')}
    train(by_iter(1, sources=sources), model=model)
    assert [len(one.seen) for one in tasks.values()] == [1, 1, 1]


def saved(path, model):
    runner = train(by_iter(3), model=model, seed=len(path))
    torch.save(dict(state_dict=net(runner).state_dict()), path)
    return weights(runner)


@pytest.mark.parametrize('stage', ['train', 'test'])
def test_plain_checkpoints_for_the_main_task_and_for_another(stage):
    mains, webs, found = saved('main.pth', headed()), saved('w.pth', headed(3)), {}
    note = {f'before_{stage}': lambda runner: found.update(weights(runner))}
    runner = make_runner(
        two_sources(),
        hooks=[Do(**note), dict(type='EMAHook')],
        model=omni(web=dict(headed(3), load_from='w.pth'), separate_norm=['web']),
        load_from='main.pth',
        test_cfg={},
        test_dataloader=loader(),
        test_evaluator=dict(type='MeanError'),
    )
    getattr(runner, stage)()
    assert {key: found[key] for key in mains} == mains
    assert found['tasks.web.head.weight'] == webs['head.weight']
    own = found['norms.web.backbone%2Enorm.running_var']
    assert own == mains['backbone.norm.running_var'] != [1] * 8
    assert 'missing keys' not in log_of(runner)


def test_a_plain_checkpoint_of_the_main_task_leaves_the_other_heads_alone():
    saved('main.pth', headed())
    runner = make_runner(None, model=omni(web=headed()), load_from='main.pth')
    before = weights(runner)['tasks.web.head.weight']
    runner.load_or_resume()
    assert weights(runner)['tasks.web.head.weight'] == before


@pytest.mark.parametrize('whose', ['run', 'task'])
def test_a_checkpoint_that_matches_nothing_is_an_error(whose):
    torch.save({'backbone.linear.weight': torch.ones(1), 'fc': torch.ones(1)}, 'x.pth')
    options = dict(model=omni(), load_from='x.pth')
    if whose == 'task':
        options = dict(model=omni(web=dict(headed(), load_from='x.pth')))
    with pytest.raises(CheckpointError, match=r'matches nothing.*Name a checkpoint'):
        train(two_sources(), **options)


@MODELS.register_module()
class Tied(nn.Module):
    def __new__(cls):
        model = MODELS.build(headed())
        model.encoder = model.backbone
        return model


BAD = [
    (omni(shared=['neck']), "names 'neck', but the main task has no.*has data_pre"),
    (
        omni(web=dict(type='Net')),
        "'backbone', but no other task.*task 'web' has.*trunk",
    ),
    (omni(shared=7), 'shared must be a list of names, but is 7'),
    (
        omni(web=headed(width=4)),
        r"task 'web'.*linear.weight is \(4, 3\) here, and \(8, 3\).*Remove 'backbone'",
    ),
    (omni(web=dict(type='Tied')), "task 'web'.*tied to its own backbone"),
    (omni(routes=dict(web='wbe')), "route of 'web' cannot be 'wbe'.*mean 'web'"),
    (omni(routes=dict(web='main')), "no source feeds task 'web'. Add a source"),
    (omni(routes=dict(main='web')), "train_dataloader.*would feed task 'web'"),
    (omni(separate_norm=['wbe']), "separate_norm: unknown source 'wbe'"),
    (omni(separate_norm='web', shared=[]), "names 'web': it shares no BatchNorm"),
    (omni(like_main=['main']), "a task in like_main cannot be 'main'"),
    (omni(shard=['backbone']), "unknown key 'shard'. Did you mean 'shared'"),
    (omni(tasks=[headed()]), 'Give models by name'),
    (omni(web=dict(type='Trunk')), "task 'web': it is a Trunk, and not a BaseModel"),
    (omni(web=dict(headed(), loss_weight=2)), 'loss_weight belongs to a source'),
    (omni(web=omni()), "task 'web': it is an OmniModel itself"),
    (omni(web=dict(like='gone.py')), "task 'web'.*no config file at 'gone.py'"),
    (
        omni(web=dict(type='Recognizer3D', _scope_='mmaction')),
        "task 'web': the toolbox mmaction is not installed: pip install mmaction2",
    ),
    (omni(web=dict(like='mmaction::tsn/x.py')), "task 'web'.*pip install mmaction2"),
]


@pytest.mark.parametrize(('model', 'message'), BAD)
def test_a_bad_model_is_refused_before_training(model, message):
    with pytest.raises(ConfigError, match=message):
        train(two_sources(), hooks=[Do(before_train=lambda _: 1 / 0)], model=model)


def test_loops_that_do_not_tell_the_source_are_refused():
    with pytest.raises(ConfigError, match=r"OmniModel needs.*combine='sum'"):
        train(two_sources(mix=dict(type='JointMix')), model=omni())
    with pytest.raises(ConfigError, match="type='OmniEpochTrainLoop'"):
        train(dict(by_epoch=True, max_epochs=1), model=omni())


def with_static_graph():
    cfg = dict(model_wrapper_cfg=dict(device_ids=None, static_graph=True))
    with pytest.raises(ConfigError, match='static_graph=True cannot train several'):
        make_runner(two_sources(), model=omni(), cfg=cfg)


@pytest.mark.slow
def test_a_static_graph_is_refused():
    on_ranks(with_static_graph)


def test_another_normalisation_gets_a_warning():
    web = dict(headed(gain=2, norm='SyncBN'), data_preprocessor=IMAGES)
    log = log_of(make_runner(None, model=omni(web=web)))
    assert "Task 'web' normalises its input differently" in log
    assert 'mean is [1, 2, 3] here, and None there' in log
    assert 'differently' not in log_of(make_runner(None, model=omni()))


def test_a_route_that_nothing_takes_gets_a_warning():
    runner = train(two_sources(), model=omni(routes=dict(wbe='web')))
    assert "routes names ['wbe'], but this run has no such" in log_of(runner)


@pytest.mark.parametrize(
    ('name', 'routes', 'message'),
    [
        (
            'web_val',
            {},
            "'web_val' is named after task 'web'.*routes={'web_val': 'web'}",
        ),
        (
            'held',
            dict(hled='web'),
            "routes names 'hled'.*'held' would go to task 'main'",
        ),
    ],
)
def test_a_set_that_a_slip_would_give_to_the_main_task(name, routes, message):
    sets = {name: dict(dataloader=loader(4))}
    options = validation(val_cfg=dict(type='OmniValLoop', sources=sets))
    with pytest.raises(ConfigError, match=message):
        train(two_sources(), model=omni(routes=routes), **options)
    runner = train(two_sources(), model=omni(routes={name: 'web'}), **options)
    assert f'scored on {name}' in log_of(runner)


def test_the_score_is_the_weighted_sum_and_chooses_the_best_checkpoint():
    runner = train(
        two_sources(8, val_interval=2),
        checkpoint=dict(type='OmniCheckpointHook', by_epoch=False, save_best='score'),
        model=omni(),
        **both_sets(score={'error': -100, 'web/error': -1}),
    )
    history = [record['metrics'] for record in eval_history(runner)]
    scores = [-100 * one['error'] - one['web/error'] for one in history]
    assert [one['score'] for one in history] == scores
    assert runner.message_hub.get_info('best_score') == max(scores)


@METRICS.register_module()
class SilentAtFirst(BaseMetric):
    default_prefix = 'coco'
    calls = 0

    def process(self, data_batch, data_samples):
        self.results.append(None)

    def compute_metrics(self, results):
        self.calls += 1
        return dict(bbox_mAP=0.25, other=0.25) if self.calls > 1 else {}


@pytest.mark.parametrize(('key', 'first'), [('bbox_mAP', '0.0'), ('other', 'nan')])
def test_a_metric_that_reports_nothing_does_not_end_the_run(key, first):
    options = both_sets(score={f'coco/{key}': 100})
    options['val_evaluator'] = [dict(type='SilentAtFirst'), dict(type='MeanError')]
    hook = dict(type='OmniCheckpointHook', by_epoch=False, save_best='score')
    runner = train(
        two_sources(val_interval=2), checkpoint=hook, model=omni(), **options
    )
    scores = [str(record['metrics']['score']) for record in eval_history(runner)]
    assert scores == [first, '25.0']
    assert runner.message_hub.get_info('best_ckpt').endswith('iter_4.pth')
    assert f'which score counts as {first}' in log_of(runner)
    assert "Task 'web': Headed of mmengine, trained on web; scored on web" in log_of(
        runner
    )


@pytest.mark.parametrize(
    ('score', 'message', 'steps'),
    [
        ({'wbe/error': 1}, "score watches 'wbe/error'.*Its sets.*'web'", 0),
        (['error'], 'Give a number for each metric', 0),
        ({'error': float('nan')}, 'Give a number for each metric', 0),
        ({'web/eror': 1}, "score watches 'web/eror'.*mean 'web/error'", 0),
    ],
)
def test_a_bad_score(score, message, steps):
    runner = make_runner(two_sources(), model=omni(), **both_sets(score=score))
    with pytest.raises(ConfigError, match=message):
        runner.train()
    assert len(net(runner).seen) == steps
