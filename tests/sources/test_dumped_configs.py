"""The config that mmengine dumps trains and resumes as its original does."""

from collections import Counter
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from mmext_omni import ConfigError, eval_history, preview_schedule
from mmext_omni.cli import test as test_command
from mmext_omni.cli import train as train_command
from tests.support import toys
from tests.support.toys import by_iter, log_of, order, seen, source, train, weights

BODY = """
randomness = dict(seed=0)
model = dict(type={Net}, dropout=0.2)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(type={Rows}, size=8),
    sampler=dict(type={DefaultSampler}),
    collate_fn=dict(type={default_collate}),
)
web = dict(dataset=dict(type={Rows}, size=6, origin='web'))
ids = dict(dataset=dict(type={Rows}, size=4, origin='ids'))
train_cfg = dict(
    type={OmniIterTrainLoop},
    max_iters=20,
    val_interval=10,
    sources=dict(web=web, ids=ids),
    mix=dict(type={RatioMix}, ratio=[1, 3, 1]),
)
val_dataloader, val_evaluator = train_dataloader, dict(type={MeanError})
val_cfg = dict(
    type={OmniValLoop}, sources=dict(web=dict(dataloader=web), ids=dict(dataloader=ids))
)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.04))
param_scheduler = dict(type={PolyLR}, by_epoch=False)
default_hooks = dict(
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=10),
    zebra=dict(type={OmniEvalHook}, name='z', dataloader=web),
    aardvark=dict(type={OmniEvalHook}, name='a', dataloader=ids),
)
"""
IMPORTS = {
    'tests.support.toys': ['MeanError', 'Net', 'Rows'],
    'mmengine.dataset': ['DefaultSampler', 'default_collate'],
    'mmengine.optim': ['PolyLR'],
    'mmext_omni': ['OmniEvalHook', 'OmniIterTrainLoop', 'OmniValLoop', 'RatioMix'],
}
NAMES = [name for names in IMPORTS.values() for name in names]
STYLES = dict(
    text=BODY.format_map({name: repr(name) for name in NAMES}),
    python='\n'.join(f'from {m} import {", ".join(n)}' for m, n in IMPORTS.items())
    + BODY.format_map({name: name for name in NAMES}),
)


def run(config, work_dir, **options):
    cfg = Config.fromfile(str(config))
    cfg.merge_from_dict(dict(work_dir=work_dir, **options))
    runner = Runner.from_cfg(cfg)
    runner.train()
    return runner


def results(runner):
    return sorted(repr(record) for record in eval_history(runner))


@pytest.fixture(params=STYLES)
def original(request):
    Path('mine.py').write_text(STYLES[request.param])
    return run('mine.py', 'first')


def test_every_dump_trains_and_previews_as_the_original(original):
    assert Counter(order(original)) == dict(main=20, web=60, ids=20)
    stored = toys.torch.load('first/iter_10.pth', weights_only=False)['meta']['cfg']
    Path('stored.py').write_text(stored)
    dumps = ['first/mine.py', 'stored.py', f'{original.log_dir}/vis_data/config.py']
    for number, dump in enumerate([*dumps, 'again0/mine.py']):
        again = run(dump, f'again{number}')
        assert seen(again) == seen(original)
        assert (weights(again), results(again)) == (
            weights(original),
            results(original),
        )
    schedule = preview_schedule('first/mine.py')
    assert [(s.name, s.share) for s in schedule.sources[1:]] == [
        ('web', 0.6),
        ('ids', 0.2),
    ]
    assert not any('train loop' in note for note in schedule.notes)


@pytest.mark.parametrize('has_order', [True, False])
def test_a_dump_resumes_exactly_even_if_a_release_left_it_sorted(original, has_order):
    options = {} if has_order else {'train_cfg.source_order': None}
    resumed = run(
        'first/mine.py', 'second', resume=True, load_from='first/iter_10.pth', **options
    )
    assert seen(resumed) == seen(original)[50:]
    assert (weights(resumed), results(resumed)) == (
        weights(original),
        results(original),
    )
    assert 'though since the checkpoint' not in log_of(resumed)
    assert ("keep the order ['main', 'web', 'ids']" in log_of(resumed)) is not has_order
    assert Config.fromfile('second/mine.py').train_cfg.source_order == ['web', 'ids']


def test_the_commands_know_dotted_names_and_yapf_takes_the_order(monkeypatch, capsys):
    monkeypatch.setattr(toys.formatter, 'FormatCode', toys.real_format_code)
    Path('mine.py').write_text(STYLES['python'])
    run('mine.py', 'first')
    test_command.main(['first/mine.py', 'first/iter_10.pth', '--val'])
    assert 'web/error' in capsys.readouterr().out.splitlines()[-1]
    train_command.main(['first/mine.py', '--no-validate', '--work-dir', 'quiet'])
    assert 'Eval [' not in capsys.readouterr().out


def test_functions_may_be_dotted_paths():
    ready = 'tests.loading.test_stream.shuffled_loader'
    web = source(4, 'web', collate_fn='mmengine.dataset.default_collate')
    runner = train(by_iter(1, sources=dict(ready=ready, web=web)))
    assert order(runner) == ['main', 'ready', 'web']


def test_source_order_names_the_first_and_refuses_unknown_names():
    sources = dict(a=source(4, 'a'), b=source(4, 'b'), c=source(4, 'c'), off=None)
    runner = train(by_iter(1, sources=sources, source_order=['c', 'off']))
    assert order(runner) == ['main', 'c', 'a', 'b']
    with pytest.raises(ConfigError, match="source_order: unknown source 'd'"):
        train(by_iter(1, sources=sources, source_order=['d']))
