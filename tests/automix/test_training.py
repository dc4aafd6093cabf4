import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import DefaultSampler, InfiniteSampler, default_collate
from mmengine.device import get_device
from mmengine.dist import get_rank
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import DATASETS, MODELS
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from mmext_omni import ConfigError, current_source, preview_schedule
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toy_tasks import RUN, headed, omni
from tests.support.toys import (
    CpuAmp,
    Do,
    Net,
    Rows,
    Seen,
    by_epoch,
    by_iter,
    loader,
    log_of,
    logged,
    make_runner,
    needs_cpu_scaler,
    needs_gpu,
    net,
    sgd,
    source,
    train,
    weights,
)


@DATASETS.register_module()
class Line(Rows):
    """Each row's label is `sign` times one linear function of its random inputs."""

    def __init__(self, size=64, sign=1, origin='main', **options):
        super().__init__(size, origin, **options)
        self.sign = sign

    def __getitem__(self, row):
        inputs = torch.randn(3)
        label = self.sign * (inputs @ torch.tensor([1.0, -2.0, 0.5]))
        return dict(super().__getitem__(row), inputs=inputs, labels=label)


@MODELS.register_module()
class Fitter(Net):
    """Its `seen` is a tuple, which a probe cannot add to."""

    def __init__(self, with_cp=False, aliased=False, **options):
        super().__init__(**options)
        self.alias = self.trunk if aliased else None
        self.with_cp, self.seen, self.passes = with_cp, (), []

    def forward(self, inputs, rows, origins, noise, pids, mode, labels=0):
        source = current_source()
        if self.with_cp:
            hidden = checkpoint(self.trunk, inputs.requires_grad_(), use_reentrant=True)
        else:
            hidden = self.trunk(inputs)
        head = self.heads[source if source in self.heads else 'main']
        errors = (head(self.dropout(hidden))[:, 0] - labels) ** 2
        if mode == 'predict':
            return [dict(error=error) for error in errors.tolist()]
        self.seen += (Seen(source, origins, rows.tolist(), noise.tolist()),)
        self.passes.append((source, rows.tolist(), int(pids[0])))
        return dict(loss=errors.mean())


def line(sign, **options):
    return dict(dataset=dict(type='Line', sign=sign), **options)


SOURCES = dict(good=line(1), bad=line(-1))
MODEL = dict(type='Fitter')


def target(**options):
    return {**loader(), **line(1, batch_size=16, **options)}


def auto(iterations=30, sources=SOURCES, **mix):
    return by_iter(iterations, sources=sources, mix=dict(type='AutoMix', **mix))


def run(cfg=None, main=None, **options):
    defaults = dict(
        model=MODEL, optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01))
    )
    return train(cfg or auto(), main or target(), **{**defaults, **options})


def drawn(runner):
    return Counter(source for source, *_ in net(runner).seen)


def outcome(runner):
    return weights(runner), net(runner).seen


def test_it_finds_the_source_that_helps_and_logs_that():
    runner = run(auto(60, interval=5))
    assert drawn(runner)['good'] > 25 and drawn(runner)['bad'] == 0
    assert logged(runner, 'share/bad') == [0] and logged(runner, 'share/good')[0] > 0.3
    assert logged(runner, 'agreement/bad')[0] < 0 < logged(runner, 'agreement/good')[0]
    table = [line.split() for line in log_of(runner).splitlines()]
    assert ['good', '64', '16', '?', '?'] in table
    assert f'good: {drawn(runner)["good"] / 60:.1%}, bad: 0.0%' in log_of(runner)


def test_another_target():
    sources = dict(SOURCES, twin=line(-1))
    counts = drawn(run(auto(40, sources, target='bad')))
    assert set(counts) == {'bad', 'twin'}


def test_five_sources_cost_at_most_thirty_percent_more_passes():
    runner = run(
        auto(800, dict(SOURCES, c=line(0), d=line(2))), target() | dict(batch_size=1)
    )
    assert len(net(runner).seen) == 800
    assert len(net(runner).passes) == 800 + 6 * 39


def test_what_it_found_replays_on_a_longer_run_of_another_config():
    sources = {"it's good": line(1), '坏': line(-1)}
    found = run(auto(100, sources, interval=5))
    Path('large.py').write_text(
        f'train_cfg = {auto(300, sources, interval=5)}', 'utf-8'
    )
    Path('replay.py').write_text(
        f"_base_ = ['large.py', '{found.work_dir}/found_mix.py']\n"
        'train_cfg = dict(mix=_base_.found_mix)'
    )
    replay = run(Config.fromfile('replay.py').train_cfg)
    assert len(net(replay).passes) == 300
    for name, count in drawn(found).items():
        assert drawn(replay)[name] == pytest.approx(3 * count, abs=2)


def pinned_equals_unprobed(model, wrapper=None, **main):
    """With hooks that draw, and a head that weight decay moves only when it is used."""
    pinned = auto(12, fixed=dict(good=0.5, bad=0.25), interval=2)
    plain = dict(pinned, mix=dict(type='WeightedMix', weights=[4, 2, 1], order='even'))
    results = []
    for cfg in (pinned, plain):
        draws = []
        hook = Do(after_train_iter=lambda _, draws=draws: draws.append(torch.rand(1)))
        optim = {**sgd(accumulative_counts=2), **(wrapper or {})}
        optim['optimizer'].update(weight_decay=0.1, lr=0.01)
        options = dict(hooks=[hook], optim_wrapper=optim, model=dict(MODEL, **model))
        runner = run(cfg, target(**main), find_unused_parameters=True, **options)
        counters = [logged(runner, f'samples/{name}') for name in SOURCES]
        results.append((*outcome(runner), draws, counters, logged(runner, 'loss')))
        assert len(net(runner).passes) == (12 + 4 * 10 if cfg is pinned else 12)
    assert results[0] == results[1]


STATEFUL = dict(norm=True, dropout=0.3, heads=('main', 'bad'))


@pytest.mark.parametrize('workers', [0, 2])
def test_with_pinned_weights_probes_change_no_bit(workers):
    pinned_equals_unprobed(STATEFUL, num_workers=workers)


def test_probes_leave_a_module_that_stands_twice_as_it_was():
    pinned_equals_unprobed(dict(STATEFUL, aliased=True))


def test_probes_work_under_reentrant_checkpointing():
    pinned_equals_unprobed(dict(STATEFUL, with_cp=True))


@pytest.mark.slow
def test_with_pinned_weights_probes_change_no_bit_on_two_ranks():
    on_ranks(pinned_equals_unprobed, STATEFUL)


@needs_cpu_scaler
def test_under_mmengines_amp_wrapper_on_the_cpu():
    pinned_equals_unprobed(STATEFUL, dict(type=CpuAmp))
    optim = dict(type=CpuAmp, optimizer=dict(type='SGD', lr=0.01))
    runner, kinds = (
        make_runner(auto(), target(), model=MODEL, optim_wrapper=optim),
        set(),
    )
    runner.model.trunk.register_forward_hook(lambda *args: kinds.add(args[2].dtype))
    runner.train()
    assert kinds == {torch.bfloat16} and set(drawn(runner)) == {'main', 'good'}


@needs_gpu
def test_under_amp():
    optim = dict(type='AmpOptimWrapper', optimizer=dict(type='SGD', lr=0.01))
    assert set(drawn(run(auto(60, interval=2), optim_wrapper=optim))) == {
        'main',
        'good',
    }


@pytest.mark.parametrize(
    'kind',
    [
        pytest.param(CpuAmp, marks=needs_cpu_scaler),
        pytest.param('AmpOptimWrapper', marks=needs_gpu),
    ],
)
def test_no_probe_overflows_at_a_loss_scale_that_training_just_bears(kind):
    optim = dict(type=kind, optimizer=dict(type='SGD', lr=0), accumulative_counts=8)
    runner = make_runner(auto(80), target(), model=MODEL, optim_wrapper=optim)
    wrapper = runner.optim_wrapper = runner.build_optim_wrapper(optim)
    wrapper.optim_context = lambda model: torch.autocast(get_device(), torch.float16)
    wrapper.loss_scaler = torch.amp.GradScaler(get_device(), init_scale=2.0**14)
    runner.train()
    assert wrapper.loss_scaler.get_scale() == 2**14
    assert 'leaves out the probe' not in log_of(runner)


def test_probes_are_loaded_by_the_workers_whose_number_changes_nothing():
    alone, pooled = run(), run(main=target(num_workers=3))
    assert outcome(alone) == outcome(pooled)
    assert [p[:2] for p in net(alone).passes] == [p[:2] for p in net(pooled).passes]
    assert os.getpid() not in {pid for *_, pid in net(pooled).passes}


def resume_everywhere(cfg, accumulate):
    optim = dict(optimizer=dict(type='SGD', lr=0.01), accumulative_counts=accumulate)
    whole = assert_resumes_exactly(
        cfg,
        target(),
        model=dict(MODEL, dropout=0.1, norm=not torch.distributed.is_initialized()),
        accumulate=accumulate,
        optim_wrapper=optim,
        resumed_with=dict(work_dir='resumed'),
    )
    assert drawn(whole)['good'] > 2
    if get_rank() == 0:
        found = Path(whole.work_dir, 'found_mix.py').read_text()
        assert Path('resumed/found_mix.py').read_text() == found
    return weights(whole), logged(whole, 'share/good')


def test_it_resumes_exactly_from_every_iteration():
    mix = dict(type='AutoMix', interval=3)
    resume_everywhere(by_epoch(2, epoch_length=8, sources=SOURCES, mix=mix), 1)


@pytest.mark.slow
def test_two_ranks_with_accumulation_agree_and_resume_exactly():
    cfg = dict(auto(16, interval=3), val_interval=8)
    first, second = on_ranks(resume_everywhere, cfg, 2)
    assert first == second


def test_a_search_that_begins_on_a_resume_says_so():
    saver = dict(type='CheckpointHook', by_epoch=False)
    run(auto(10), checkpoint=saver, work_dir='run')
    runner = run(auto(40, interval=2), resume=True, work_dir='run')
    assert 'begins its search at iteration 10,' in log_of(runner)
    assert 'of the steps since iteration 10.' in log_of(runner)
    assert 'from iteration 10 to 40 of 40' in Path('run/found_mix.py').read_text()


def test_a_source_that_is_fixed_at_zero_is_never_read():
    runner = run(auto(fixed=dict(bad=0)))
    assert {source for source, *_ in net(runner).passes} == {'main', 'good'}


def test_a_drawn_source_is_held_for_an_accumulation_window():
    optim = dict(optimizer=dict(type='SGD', lr=0.01), accumulative_counts=3)
    names = [source for source, *_ in net(run(optim_wrapper=optim)).seen]
    assert names[::3] == names[1::3] == names[2::3] and 'good' in names


def test_a_ready_loader_as_main_keeps_its_order():
    def rows_of(cfg):
        dataset = Line()
        sampler = DefaultSampler(dataset, seed=3)
        ready = DataLoader(dataset, 16, sampler=sampler, collate_fn=default_collate)
        steps = net(run(cfg, ready)).seen
        return [rows for source, _, rows, _ in steps if source == 'main']

    sources = {n: dict(s, collate_fn=default_collate) for n, s in SOURCES.items()}
    probed = rows_of(auto(30, sources, interval=1))
    assert probed == rows_of(by_iter(30))[: len(probed)] and len(probed) > 6


@pytest.mark.parametrize('sign', [float('nan'), float('inf'), 1e38])
def test_a_gradient_that_is_not_finite_reaches_no_weight(sign):
    runner = run(auto(40, dict(SOURCES, broken=line(sign)), interval=2))
    assert set(drawn(runner)) == {'main', 'good'}
    assert logged(runner, 'share/broken') == [0]
    assert all(one.isfinite().all() for one in runner.model.parameters())
    assert log_of(runner).count("leaves out the probe of source 'broken'") == 1


def test_loss_weight_keeps_a_sources_agreement_unless_it_is_zero():
    def agreement(weight):
        runner = run(auto(1, dict(good=line(1, loss_weight=weight))))
        gauge = runner.message_hub.log_scalars.get('train/agreement/good')
        return gauge and gauge.current()

    assert agreement(0.1) == agreement(1) > 0
    assert agreement(0) is None
    halved = run(auto(30, dict(SOURCES, good=line(1, loss_weight=0.5))))
    assert drawn(halved)['good'] and weights(halved) != weights(run())


def two_tasks(**mix):
    return auto(40, dict(web=source(8, 'webweb')), **mix)


def test_another_tasks_head_is_trained_even_if_it_does_not_help():
    runner = train(two_tasks(), loader(8), model=omni(separate_norm=['web']))
    assert logged(runner, 'samples/web')[0] >= 2 * 3
    assert logged(runner, 'agreement/web') != [0]


def test_with_several_tasks_probes_change_no_bit():
    model = omni(separate_norm=['web'])
    plain = dict(two_tasks(), mix=dict(type='WeightedMix', order='even'))
    pinned = train(two_tasks(fixed=dict(web=1)), loader(8), model=model)
    assert weights(pinned) == weights(train(plain, loader(8), model=model))


def test_a_source_that_shares_no_parameter_is_refused_unless_it_is_fixed():
    model = omni(headed(frozen=True, norm='none'), web=headed(3, norm='none'))
    with pytest.raises(ConfigError, match="'web': it trains no parameter.*fixed="):
        train(two_tasks(), loader(8), model=model)
    runner = train(two_tasks(fixed=dict(web=1)), loader(8), model=model)
    assert logged(runner, 'samples/web') == [40]


STREAM = dict(feed=dict(dataset=dict(type='Stream', size=40)))


def test_a_stream_takes_a_fixed_weight_and_is_not_probed():
    runner = run(auto(30, dict(SOURCES, **STREAM), fixed=dict(feed=0.5)))
    probed = Counter(source for source, *_ in net(runner).passes)
    assert probed['feed'] == drawn(runner)['feed'] > 2


@pytest.mark.parametrize(
    ('cfg', 'message'),
    [
        (auto(target='god'), "target cannot be 'god'. Did you mean 'good'"),
        (
            auto(sources=dict(web=line(1, loss_weight=0)), target='web'),
            "target, 'web', has loss_weight=0",
        ),
        (auto(sources=None), 'nothing to mix'),
        (auto(sources=STREAM), "source 'feed', a stream.*fixed={'feed': WEIGHT}"),
        (auto(sources=STREAM, target='feed'), "'feed', a stream.*map-style dataset.$"),
        (auto(fixed=dict(main=2)), "fixed names the target, 'main'"),
        (auto(fixed=dict(web=2)), "fixed: unknown source 'web'"),
        (auto(fixed=dict(bad=-1)), "fixed is -1 for source 'bad'"),
        (auto(fixed=['bad']), r'Give dict\(SOURCE=WEIGHT\)'),
        (auto(interval=0), 'interval must be a whole number of at least 1'),
        (auto(weights=[1, 1, 1]), "unknown key 'weights'"),
    ],
)
def test_bad_settings(cfg, message):
    with pytest.raises(ConfigError, match=message):
        run(cfg)


def test_what_it_cannot_work_with():
    model = Fitter()
    parts = dict(a=model.trunk, b=model.heads)
    wrappers = {
        n: OptimWrapper(torch.optim.SGD(m.parameters(), 0.1)) for n, m in parts.items()
    }
    with pytest.raises(ConfigError, match='AutoMix needs one optimizer'):
        run(model=model, optim_wrapper=OptimWrapperDict(**wrappers))
    with pytest.raises(ConfigError, match='set_weights needs a WeightedMix'):
        run(hooks=[Do(before_train=lambda r: r.train_loop.set_weights([1, 1, 1]))])
    endless = DataLoader(rows := Line(), 16, sampler=InfiniteSampler(rows))
    with pytest.raises(ConfigError, match="second sampler for source 'main'"):
        run(main=endless)


def test_the_preview_says_that_the_shares_are_not_known():
    cfg = Config(dict(RUN, model=headed(), train_cfg=auto()))
    schedule = preview_schedule(cfg, dataset_size=dict(main=64, good=64, bad=64))
    assert 'The shares are not known in advance' in schedule.summary()
    assert schedule.shares is None and len(schedule) == 30
    assert [(one.share, one.passes) for one in schedule.sources] == [(None, None)] * 3
