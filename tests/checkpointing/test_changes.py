"""A resume under another config: what would be wrong is refused or recomputed."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import BaseDataset
from mmengine.hooks import EarlyStoppingHook
from mmengine.registry import DATASETS

from mmext_omni import CheckpointError, eval_history
from mmext_omni.checkpointing.best_scores import changed_sets
from mmext_omni.checkpointing.config_changes import (
    Change,
    as_json_values,
    changes_between,
    stored_config,
)
from tests.support.toys import (
    by_epoch,
    loader,
    log_of,
    sample,
    sgd,
    source,
    train,
    validation,
)

VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from('abc'), inner),
)


@given(VALUES, VALUES)
def test_two_settings_have_changes_unless_they_are_the_same(first, second):
    old, new = (as_json_values(dict(model=one)) for one in (first, second))
    assert changes_between(old, old) == []
    assert len(changes_between(old, new)) == len(changes_between(new, old))
    assert all(x.old != x.new for x in changes_between(old, new))


def run(epochs, factor=-1, web=None, score=None, main=None, loop=(), **options):
    sets = dict(web=dict(dataloader=web or loader(4, 'web', noisy=False)))
    val_cfg = dict(type='OmniValLoop', sources=sets, score=score or dict(error=factor))
    saver = dict(type='OmniCheckpointHook', interval=1, save_best='score')
    stopper = dict(
        type='EarlyStoppingHook', monitor='score', rule='greater', patience=9
    )
    settings = dict(validation(val_cfg=val_cfg), work_dir='run', resume=True, **options)
    return train(by_epoch(epochs, **dict(loop)), main, [stopper], saver, **settings)


def best_files():
    return sorted(path.name for path in Path('run').glob('best_*'))


def scores(runner, key='score'):
    return [record['metrics'][key] for record in eval_history(runner)]


@pytest.mark.parametrize('factor', [-10, -0.1])
def test_other_factors_recompute_the_scores_so_far(factor):
    run(3)
    runner = run(8, factor)
    assert scores(runner) == [factor * error for error in scores(runner, 'error')]
    best = max(scores(runner))
    assert best_files() == [f'best_score_epoch_{scores(runner).index(best) + 1}.pth']
    assert runner.message_hub.get_info('best_score') == best
    (stopper,) = (one for one in runner.hooks if isinstance(one, EarlyStoppingHook))
    assert stopper.best_score <= best and stopper.best_score in scores(runner)


def test_of_equal_scores_the_best_file_has_the_first():
    first = run(3, score=dict(count=1))
    worth = -scores(first, 'error')[0]
    assert f'The best score so far is {worth:.6g}' in log_of(run(3))


def test_which_changes_are_of_what_a_set_measures():
    for folder, text in dict(a='1', moved='1', other='2').items():
        Path(folder).mkdir()
        Path(folder, 'val.json').write_text(text)
    for path, old, new, sets in [
        ('val_evaluator.ann_file', 'a/val.json', 'moved/val.json', set()),
        ('val_evaluator.ann_file', 'a/val.json', 'other/val.json', {''}),
        ('val_evaluator.outfile_prefix', 'job1', 'job2', set()),
        ('val_cfg.sources.web.dataloader.batch_size', 1, 2, set()),
        ('val_cfg.sources.web.labels', None, 'own', {'web'}),
        ('model.tasks.web.test_cfg.nms', 0.5, 0.6, {''}),
    ]:
        assert changed_sets([Change(path, old, new)], ()) == sets, path


def test_a_dump_is_read_as_far_as_it_can_be():
    text = 'model = dict(most=-inf)\nval_evaluator = dict(call=print)'
    stored = stored_config(dict(meta=dict(cfg=text)))
    assert stored['model'] == dict(most=float('-inf')) and 'val_evaluator' not in stored


def test_keys_beside_the_tasks_are_the_main_tasks():
    texts = (
        "model = dict(type='OmniModel', tasks=dict(main=dict(a=1, b=2)), b=3)",
        "model = dict(type='OmniModel', tasks=dict(main=dict(a=1, b=3)))",
    )
    old, new = (stored_config(dict(meta=dict(cfg=text))) for text in texts)
    assert changes_between(old, new) == []


def test_another_set_starts_the_best_anew_and_keeps_the_old_file():
    score = {'web/count': -1}
    run(2, score=score)
    runner = run(3, web=loader(9, 'web'), score=score)
    assert best_files() == ['best_score_epoch_1.pth', 'best_score_epoch_2.pth']
    assert 'The best score starts anew' in log_of(runner)


def test_a_set_that_is_not_in_the_score_leaves_the_best_as_it_is():
    run(2, score=dict(count=1))
    run(3, web=loader(9, 'web'), score=dict(count=1))
    assert best_files() == ['best_score_epoch_1.pth']


def test_every_other_change_is_listed():
    run(1, loop=dict(sources=dict(web=source(4, 'web'))))
    assert 'has changed' not in log_of(
        run(1, loop=dict(sources=dict(web=source(4, 'web'))))
    )
    loop = dict(sources=dict(web=source(4, 'web', loss_weight=2)))
    log = log_of(run(2, loop=loop, optim_wrapper=sgd(accumulative_counts=2)))
    assert '- train_cfg.sources.web.loss_weight went from None to 2\n' in log
    assert '- optim_wrapper.accumulative_counts went from None to 2\n' in log


@DATASETS.register_module()
class Files(BaseDataset):
    def load_data_list(self):
        return [dict(img_path=str(x)) for x in sorted(Path(self.data_root).iterdir())]

    def prepare_data(self, row):
        return sample('main', row, False)


def files(folder, size=None):
    for number in range(6) if size else ():
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f'{number}.jpg').write_bytes(bytes(size + number))
    return dict(loader(), dataset=dict(type='Files', data_root=folder))


def test_other_images_are_refused_and_a_moved_folder_is_not():
    run(1, main=files('first', 10))
    with pytest.raises(CheckpointError, match="source 'main': it has other images"):
        run(2, main=files('second', 20))
    shutil.move('first', 'moved')
    assert run(2, main=files('moved')).iter == 6
    lenient = run(3, main=files('second'), loop=dict(strict_resume=False))
    assert 'starts a new pass, since it has other images' in log_of(lenient)


def test_a_moved_set_keeps_its_best_score_and_one_of_other_images_does_not():
    score = {'web/count': 1}
    run(1, web=files('first', 10), score=score)
    shutil.move('first', 'moved')
    run(2, web=files('moved'), score=score)
    assert best_files() == ['best_score_epoch_1.pth']
    run(3, web=files('second', 20), score=score)
    assert len(best_files()) == 2
