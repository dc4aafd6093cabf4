import json
from pathlib import Path

import pytest
import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import BaseDataElement

from mmext_omni import ConfigError, eval_history
from tests.support.toys import (
    Do,
    MeanError,
    Net,
    by_epoch,
    loader,
    log_of,
    logged,
    make_runner,
    net,
    source,
    train,
    validation,
    weights,
)

STOCK = dict(by_epoch=True, max_epochs=2)


def web(size=7, **options):
    return dict(dataloader=source(size, 'web', noisy=False), **options)


def omni_val(**options):
    return validation(val_cfg=dict(type='OmniValLoop', **options))


def last_metrics(runner):
    return eval_history(runner)[-1]['metrics']


def test_the_stock_set_keeps_its_names_and_values():
    assert last_metrics(train(by_epoch(), **omni_val())) == last_metrics(
        train(by_epoch(), **validation())
    )


@pytest.mark.parametrize('train_cfg', [STOCK, by_epoch(2)])
def test_several_sets_report_at_once_and_leave_training_alone(train_cfg):
    fired = []
    hook = Do(
        with_args=True, after_val_epoch=lambda runner, metrics: fired.append(metrics)
    )
    runner = train(
        train_cfg, hooks=[hook], **omni_val(sources=dict(web=web(), off=None))
    )
    metrics = fired[-1]
    assert len(fired) == 2
    assert (metrics['count'], metrics['web/count'], metrics['mean/count']) == (5, 7, 6)
    assert metrics['mean/error'] == (metrics['error'] + metrics['web/error']) / 2
    assert weights(runner) == weights(train(train_cfg, **omni_val()))


class Origin(MeanError):
    def compute_metrics(self, results):
        return dict(origin=self.dataset_meta['origin'], source=results[0]['source'])


@pytest.mark.parametrize('evaluator', [dict(type=Origin), Evaluator(Origin())])
def test_each_set_has_its_own_metainfo_and_source_name(evaluator):
    shown = set()

    def note(runner):
        shown.add(
            (
                runner.visualizer.dataset_meta['origin'],
                runner.val_dataloader.dataset.origin,
            )
        )

    sources = dict(web=web(), own=web(evaluator=dict(type='MeanError')))
    settings = dict(omni_val(sources=sources), val_evaluator=evaluator)
    metrics = make_runner(None, hooks=[Do(after_val_iter=note)], **settings).val()
    assert (metrics['origin'], metrics['source']) == ('val', None)
    assert (metrics['web/origin'], metrics['web/source']) == ('web', 'web')
    assert metrics['own/count'] == 7
    assert not any(key.startswith('mean/') for key in metrics)
    assert shown == {('val', 'val'), ('web', 'web')}


def test_the_mean_drives_save_best_early_stopping_and_the_plateau():
    runner = train(
        by_epoch(9),
        hooks=[
            dict(
                type='EarlyStoppingHook', monitor='mean/count', rule='less', patience=3
            )
        ],
        checkpoint=dict(type='CheckpointHook', save_best='mean/error', rule='less'),
        param_scheduler=dict(type='ReduceOnPlateauLR', monitor='web/count', patience=0),
        **omni_val(sources=dict(web=web())),
    )
    assert runner.epoch == 4
    assert list(Path(runner.work_dir).glob('best_mean_error_*.pth'))
    assert logged(runner, 'lr')[-1] == pytest.approx(0.05 * 0.01)


def test_progress_and_eta_span_all_sets():
    etas = []
    hook = Do(
        'LOW',
        after_val_iter=lambda runner: etas.append(runner.message_hub.get_info('eta')),
    )
    logger = dict(logger=dict(type='LoggerHook', interval=1))
    runner = train(
        by_epoch(1),
        hooks=[hook],
        default_hooks=logger,
        **omni_val(sources=dict(web=web())),
    )
    assert all(f'Epoch(val) [1][{n}/7]' in log_of(runner) for n in range(1, 8))
    assert min(etas[:-1]) > etas[-1] == 0


def test_the_loss_is_a_mean_over_samples_and_is_logged_unsmoothed():
    runner = train(by_epoch(3), **omni_val(sources=dict(web=web()), compute_loss=True))
    metrics = last_metrics(runner)
    for prefix in ('', 'web/', 'mean/'):
        assert metrics[f'{prefix}loss'] == pytest.approx(metrics[f'{prefix}error'])
    assert f'web/loss: {metrics["web/loss"]:.4f}' in log_of(runner).splitlines()[-1]


class LossReturningNet(Net):
    def val_step(self, data):
        loss = BaseDataElement(loss=dict(loss_a=torch.tensor(2.0)))
        return [*super().val_step(data), loss]


def test_losses_returned_with_the_predictions_work_as_in_the_stock_loop():
    model = dict(type=LossReturningNet)
    ours, stock = (
        make_runner(None, model=model, **v).val() for v in (omni_val(), validation())
    )
    assert ours == stock
    assert ours['val_loss'] == 2


def test_a_shuffling_dropping_loader_still_counts_every_sample():
    settings = dict(omni_val(), val_dataloader=loader(5, drop_last=True))
    assert make_runner(None, **settings).val()['count'] == 5


def test_the_test_loop():
    runner = make_runner(
        None,
        test_cfg=dict(type='OmniTestLoop', sources=dict(web=web())),
        test_dataloader=loader(5),
        test_evaluator=dict(type='MeanError'),
    )
    assert runner.test()['mean/count'] == 6
    assert not Path(runner.work_dir, 'eval_history.jsonl').exists()
    record = json.loads(Path(runner.log_dir, 'eval_history.jsonl').read_text())
    assert record['metrics']['test/web/count'] == 7


@pytest.mark.parametrize(
    ('sources', 'message'),
    [
        (dict(web=web(0)), "evaluation set 'web': it is empty"),
        (dict(mean=web()), "'mean' cannot be a name"),
        (dict(web=source(4, 'web')), "set 'web': give dict\\(dataloader="),
        (dict(web=web(evalutor=None)), "set 'web': unknown key 'evalutor'"),
        (
            dict(web=web(evaluator=[dict(type='MeanError')] * 2)),
            "set 'web'.* listed twice",
        ),
        (
            dict(web=dict(dataloader=dict(dataset=dict(type='Stream', size=0)))),
            "set 'web': it is empty",
        ),
        (
            {'a': web(evaluator=dict(type='MeanError', prefix='b')), 'a/b': web()},
            "set 'a' and evaluation set 'a/b' both report",
        ),
    ],
)
def test_bad_sets_are_refused_before_training(sources, message):
    runner = make_runner(by_epoch(), **omni_val(sources=sources))
    with pytest.raises(ConfigError, match=message):
        runner.train()
    assert net(runner).seen == []
