import json
import multiprocessing
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import default_collate
from torch.utils.data import DataLoader

from mmext_omni import ConfigError, OmniEvalHook, eval_history
from tests.support.datasets import SelfScoring
from tests.support.toys import (
    Do,
    MeanError,
    Rows,
    by_epoch,
    by_iter,
    log_of,
    logged,
    make_runner,
    net,
    seen,
    source,
    train,
    validation,
    weights,
)

STOCK_EPOCHS, STOCK_ITERS = (
    dict(by_epoch=True, max_epochs=3),
    dict(by_epoch=False, max_iters=5, val_interval=2),
)
EMA = dict(type='EMAHook', momentum=0.1)


def web_hook(**options):
    defaults = dict(
        dataloader=source(7, 'web'), evaluator=dict(type='MeanError'), name='web'
    )
    return dict(type='OmniEvalHook', **{**defaults, **options})


def moments(runner, key):
    return [
        (r['epoch'], r['iter']) for r in eval_history(runner) if key in r['metrics']
    ]


def values(runner, key):
    return [r['metrics'][key] for r in eval_history(runner) if key in r['metrics']]


@pytest.mark.parametrize('priority', ['HIGHEST', 'LOWEST'])
@pytest.mark.parametrize('loop', [STOCK_EPOCHS, by_epoch(3)])
def test_initial_alone_scores_the_loaded_raw_weights_once(priority, loop):
    trained = train(
        by_epoch(1), checkpoint=dict(type='CheckpointHook', interval=1), **validation()
    )
    hook = dict(type='OmniEvalHook', initial=True, priority=priority)
    runner = train(
        loop,
        hooks=[EMA, hook],
        load_from=f'{trained.work_dir}/epoch_1.pth',
        **validation(),
    )
    assert moments(runner, 'error') == [(0, 0), (1, 5), (2, 10), (3, 15)]
    assert values(runner, 'error')[0] == values(trained, 'error')[0]


def test_initial_does_not_score_the_emas_copy_of_uninitialised_weights():
    def first(*hooks):
        return values(
            train(by_epoch(1), hooks=[*hooks, web_hook(initial=True)]), 'web/error'
        )[0]

    assert first(EMA) == first()


def test_it_uses_every_validation_set():
    sources = dict(web=dict(dataloader=source(7, 'web')))
    settings = validation(val_cfg=dict(type='OmniValLoop', sources=sources))
    hooks = [
        dict(type='OmniEvalHook', initial=True),
        dict(type='OmniEvalHook', name='again'),
    ]
    runner = train(by_epoch(1), hooks=hooks, **settings)
    assert moments(runner, 'mean/error') == [(0, 0), (1, 5)]
    assert values(runner, 'again/web/error') == values(runner, 'web/error')[1:]


@pytest.mark.parametrize(
    ('loop', 'options', 'expected'),
    [
        (STOCK_EPOCHS, dict(interval=2), [(2, 10), (3, 15)]),
        (by_epoch(2), dict(interval=4, by_epoch=False), [(0, 4), (1, 8), (2, 10)]),
        (STOCK_ITERS, dict(), [(0, 2), (0, 4), (0, 5)]),
        (by_iter(6), dict(interval=3, initial=True), [(0, 0), (0, 3), (0, 6)]),
    ],
)
def test_every_interval_and_at_the_end(loop, options, expected):
    assert moments(train(loop, hooks=[web_hook(**options)]), 'web/error') == expected


def test_at_the_end_of_a_run_that_stops_early():
    stop = Do(
        after_train_epoch=lambda runner: setattr(
            runner.train_loop, 'stop_training', True
        )
    )
    assert moments(
        train(by_epoch(9), hooks=[web_hook(interval=5), stop]), 'web/error'
    ) == [(1, 5)]


@pytest.mark.parametrize(
    'loop', [STOCK_EPOCHS, STOCK_ITERS, by_epoch(3), by_iter(8, val_interval=2)]
)
def test_it_changes_no_bit_of_training(loop):
    def run(*hooks):
        runner = train(
            loop,
            hooks=[EMA, *hooks],
            model=dict(type='Net', norm=True, dropout=0.3),
            param_scheduler=dict(
                type='ReduceOnPlateauLR', monitor='error', patience=0, threshold=0.5
            ),
            checkpoint=dict(type='CheckpointHook', save_best='error', rule='less'),
            **validation(num_workers=1, persistent_workers=True),
        )
        return (
            weights(runner),
            logged(runner, 'lr'),
            seen(runner),
            runner.message_hub.get_info('best_score'),
        )

    observers = [
        dict(type='OmniEvalHook', initial=True),
        web_hook(
            initial=True, interval=1, by_epoch=False, weights='both', compute_loss=True
        ),
    ]
    assert run(*observers) == run()


def test_ema_raw_and_both():
    def run(*hooks, **options):
        val = source(5, 'val', noisy=False)
        return train(
            by_epoch(1),
            hooks=[*hooks, web_hook(dataloader=val, **options)],
            **validation(),
        )

    plain, default, raw, both = (
        run(),
        run(EMA),
        run(EMA, weights='raw'),
        run(EMA, weights='both'),
    )
    assert (
        values(default, 'web/error')
        == values(default, 'error')
        != values(plain, 'error')
    )
    assert (
        values(raw, 'web/error')
        == values(both, 'raw/web/error')
        == values(plain, 'error')
    )
    assert values(both, 'web/error') == values(default, 'error')


class Failing(MeanError):
    def process(self, data_batch, data_samples):
        random.random(), np.random.rand(), torch.rand(1)
        raise ArithmeticError


def test_everything_is_as_before_after_an_exception():
    def state(runner):
        modes = [module.training for module in runner.model.modules()]
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return weights(runner), modes, generators

    before = []

    def freeze(runner):
        net(runner).dropout.eval()
        before.append(state(runner))

    hooks = [EMA, Do(after_train_epoch=freeze), web_hook(evaluator=dict(type=Failing))]
    runner = make_runner(by_epoch(), hooks=hooks)
    with pytest.raises(ArithmeticError):
        runner.train()
    assert [state(runner)] == before


def test_the_dataset_scores_features_in_its_own_order():
    data = SelfScoring(7, noisy=False)
    shuffled = DataLoader(data, 3, shuffle=True, collate_fn=default_collate)
    runner = train(by_epoch(1), hooks=[OmniEvalHook(shuffled, mode='tensor', scale=2)])
    expected = net(runner)(**default_collate(list(data)))
    torch.testing.assert_close(torch.stack(data.results), expected)
    assert data.logger is runner.logger
    assert values(runner, 'total') == [14]


class ScoringBatches(list):
    def evaluate(self, results):
        return dict(rows=[result['row'] for result in results])


def test_any_sized_iterable_can_score_itself():
    batches = ScoringBatches(DataLoader(Rows(5), 2, collate_fn=default_collate))
    assert values(train(by_epoch(1), hooks=[OmniEvalHook(batches)]), 'rows') == [
        [0, 1, 2, 3, 4]
    ]


def test_it_falls_back_on_the_validation_evaluator_and_ends_its_workers():
    hook = web_hook(
        evaluator=None,
        dataloader=source(7, 'web', num_workers=1, persistent_workers=True),
    )
    assert (
        values(train(STOCK_EPOCHS, hooks=[hook], **validation()), 'web/count')
        == [7] * 3
    )
    assert multiprocessing.active_children() == []


class Drawing(SelfScoring):
    def visualize(self, results, form):
        picture = np.full((4, 6, 3), len(results), np.uint8)
        return dict(
            named={'../a $b': picture, 'grey': np.ones((4, 6))},
            listed=[picture, picture],
            easycv=dict(images=[picture] * 2, img_metas=[dict(filename='x/1.jpg')] * 2),
        )[form]


@pytest.mark.parametrize('form', ['named', 'listed', 'easycv'])
def test_results_and_pictures_reach_the_folder_and_tensorboard(form):
    events = pytest.importorskip(
        'tensorboard.backend.event_processing.event_accumulator'
    )
    backends = [dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')]
    hook = web_hook(
        dataloader=dict(dataset=Drawing(3)),
        evaluator=None,
        initial=True,
        visualization_config=dict(form=form),
    )
    runner = train(
        by_epoch(1),
        hooks=[hook],
        visualizer=dict(type='Visualizer', vis_backends=backends),
    )

    folder = Path(runner.log_dir, 'vis_data')
    assert len(list(folder.glob('vis_image/web_*.png'))) == 4
    board = events.EventAccumulator(str(folder)).Reload()
    assert [(event.step, event.value) for event in board.Scalars('web/total')] == [
        (0, 3),
        (1, 3),
    ]
    assert [
        [(e.step, e.width) for e in board.Images(tag)] for tag in board.Tags()['images']
    ] == [[(0, 6), (1, 6)]] * 2
    assert 'Eval [epoch 1][iter 5]  web/total: 3' in log_of(runner)


def test_without_flush_buffer_results_ride_on_the_next_training_line():
    logger = dict(logger=dict(type='LoggerHook', interval=2))
    runner = train(
        by_iter(10),
        hooks=[web_hook(interval=5, flush_buffer=False)],
        default_hooks=logger,
    )
    sixth, last = (
        line for line in log_of(runner).splitlines() if 'web/count: 7' in line
    )
    assert 'Epoch(train) [1][6/5]' in sixth
    assert 'Eval [epoch 0][iter 10]' in last
    scalars = map(
        json.loads,
        Path(runner.log_dir, 'vis_data/scalars.json').read_text().splitlines(),
    )
    assert [line['step'] for line in scalars if 'web/count' in line] == [6, 10]


@pytest.mark.parametrize(
    ('hooks', 'options', 'message'),
    [
        ([web_hook(evaluator=None)], {}, "set 'web': nothing can score it"),
        ([web_hook(dataloader=source(0, 'web'))], {}, "set 'web': it is empty"),
        (
            [web_hook(), web_hook()],
            {},
            r"Hook 1 \('web'\) and OmniEvalHook 2 \('web'\) both",
        ),
        (
            [web_hook(name=None)],
            validation(),
            'the validation loop and OmniEvalHook 1 both',
        ),
        ([EMA, dict(type='OmniEvalHook', weights='raw')], validation(), 'both report'),
        ([dict(type='OmniEvalHook', initial=True)], {}, 'has no validation set'),
        ([web_hook(weights='both')], {}, 'needs an EMAHook'),
        ([web_hook(weights='EMA')], {}, "weights cannot be 'EMA'"),
        ([web_hook(by_epoch=True)], {}, 'the train loop has no epochs'),
        ([web_hook(interval=0)], {}, 'interval must be'),
        ([web_hook(intreval=2)], {}, "'intreval'.* check its spelling"),
        ([web_hook(name='mean')], {}, "'mean' cannot be a name"),
        ([web_hook(visualization_config=dict(a=1))], {}, 'has a visualize'),
        (
            [
                web_hook(
                    dataloader=dict(dataset=SelfScoring(3)), evaluator=None, scael=2
                )
            ],
            {},
            "'web'.*'scael'",
        ),
    ],
)
def test_bad_settings_are_refused_before_the_first_step(hooks, options, message):
    step = Do(before_train_iter=lambda _: pytest.fail('training began'))
    with pytest.raises(ConfigError, match=message):
        train(by_iter(), hooks=[*map(dict, hooks), step], **options)


def test_a_hook_leaves_borrowed_metrics_their_collect_device():
    hook = dict(type='OmniEvalHook', initial=True, collect_device='gpu')
    runner = train(by_epoch(1), hooks=[hook], **validation())
    assert [one.collect_device for one in runner.val_evaluator.metrics] == ['cpu']
