"""Datasets of no toolbox, through a real Runner."""

import shutil
from pathlib import Path

import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.runner import CheckpointLoader
from torch.utils.data import DataLoader

from mmext_omni import ConfigError, SampleError, eval_history
from tests.support.processes import on_ranks
from tests.support.toy_classes import (
    Letters,
    LetterStream,
    PlainLetters,
    classifier,
    letters,
)
from tests.support.toys import (
    FIXTURES,
    Do,
    Rows,
    by_iter,
    loader,
    log_of,
    make_runner,
    net,
    train,
)


def run(web, count=3, iterations=40, sets=None, classes=None, start=train, **options):
    """Main has a, b and c."""
    val_cfg = dict(type='OmniValLoop', sources=sets or {})
    settings = dict(
        model=classifier(count),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=1)),
        val_cfg=val_cfg,
        val_dataloader=letters('cab'),
        val_evaluator=dict(type='Hits'),
    )
    train_cfg = by_iter(iterations, sources=dict(web=web), classes=classes)
    return start(train_cfg, letters('abc'), **{**settings, **options})


def scores(runner):
    return eval_history(runner)[-1]['metrics']


def ready(dataset):
    return DataLoader(dataset, 2, collate_fn=pseudo_collate)


FORMS = dict(
    config=lambda: letters('dca'),
    plain=lambda: letters('dca', 'PlainLetters'),
    built=lambda: dict(dataset=Letters('dca')),
    ready=lambda: ready(Letters('dca')),
    stream=lambda: dict(dataset=LetterStream('dca')),
    workers=lambda: dict(dataset=LetterStream('dca'), num_workers=1),
)


@pytest.mark.parametrize('form', FORMS)
def test_every_form_of_dataset_goes_by_name(form):
    web = FORMS[form]()
    runner = run(web, 4, sets=dict(web=dict(dataloader=FORMS[form]())), classes='union')
    assert net(runner).trained == {('a', 0), ('b', 1), ('c', 2), ('d', 3)}
    assert scores(runner) == {'hits': 1, 'web/hits': 1, 'mean/hits': 1}
    if form == 'built':  # which is the user's, and stays as it was
        assert web['dataset'].metainfo['classes'] == tuple('dca')
        assert web['dataset'].get_gt_labels()[0] == 0


def test_the_line_for_a_name_with_a_quote_can_be_pasted_into_a_config():
    web = dict(dataset=with_classes(PlainLetters('ba'), ["b's", 'a']))
    with pytest.raises(ConfigError, match=r"""labels=\[\("b's", None\)\]"""):
        run(web)
    pairs = [("b's", 'b')]
    hook = dict(type='OmniEvalHook', name='web', dataloader=dict(web), labels=pairs)
    cfg = dict(web=dict(labels=pairs))  # which the Runner dumps
    runner = run(dict(web, labels=pairs), hooks=[hook], cfg=cfg)
    assert net(runner).trained == set(zip('abc', range(3)))
    assert eval_history(runner)[0]['metrics']['web/hits'] == 1


def on_two_ranks():
    runner = run(letters('dca'), 4, classes='union', work_dir='run')
    return scores(runner), net(runner).trained <= set(zip('abcd', range(4)))


@pytest.mark.slow
def test_on_two_ranks():
    assert on_ranks(on_two_ranks) == [(dict(hits=1), True)] * 2
    assert Path('run/classes.csv').read_text().splitlines()[-1] == 'main,3,d,,d,'


def test_the_checkpoint_names_the_classes_of_a_main_that_is_no_mmengine_dataset():
    saver = dict(type='CheckpointHook', by_epoch=False, interval=1)
    main = letters('abc', 'PlainLetters')
    runner = train(
        by_iter(1, classes=list('cxba')), main, (), saver, model=classifier(4)
    )
    meta = CheckpointLoader.load_checkpoint(f'{runner.work_dir}/iter_1.pth')['meta']
    assert meta['dataset_meta']['classes'] == tuple('cxba')
    assert runner.visualizer.dataset_meta['classes'] == tuple('cxba')
    assert net(runner).trained == {('a', 3), ('b', 2)}


def test_dropped_rows_of_a_plain_dataset_are_left_out_or_refused():
    dataset = PlainLetters('dca')
    web = dict(dataset=dataset, labels=dict(d=None))
    with pytest.raises(ConfigError, match="'web'.*cannot be left out.*get_gt_labels"):
        run(web)
    dataset.targets = [row['gt_label'] for row in dataset.rows]
    assert len(run(web).train_loop.datasets['web']) == 4


def with_classes(dataset, names):
    dataset.metainfo = dict(classes=names and tuple(names))
    return dataset


class WithParents(PlainLetters):
    def __getitem__(self, row):
        sample = super().__getitem__(row)
        sample['data_samples'].gt_parent_label = torch.tensor([0])
        return sample


@pytest.mark.parametrize(
    ('web', 'message'),
    [
        (letters('ba', labels='byname'), "labels.*'by_name'"),
        (letters('ba', labels=dict(c='a')), "labels: unknown class 'c'"),
        (letters('ba', labels=dict(b=0)), "labels has 0 for 'b'"),
        (letters('d', labels=dict(d=None)), 'drops every class'),
        (letters('ba', compete='own'), "unknown key 'compete'"),
        (dict(dataset=Rows(4), labels='by_name'), 'its labels have no names'),
        (
            dict(dataset=with_classes(Rows(4), 'ba')),
            'no data sample with one of gt_label',
        ),
        (dict(dataset=WithParents('ba')), "field 'gt_parent_label'"),
    ],
)
def test_what_cannot_be_mapped_is_refused_before_training(web, message):
    with pytest.raises(ConfigError, match=f"(?s)'web'.*{message}"):
        run(web, start=lambda *args, **kw: make_runner(*args, **kw).train_loop)


def test_a_stream_that_cannot_be_mapped_fails_on_its_first_batch():
    web = dict(dataset=LetterStream('dca'), labels=dict(d=None))
    with pytest.raises((ConfigError, SampleError), match='cannot leave that out'):
        run(web)


def test_unknown_samples_need_no_map_if_their_numbers_stay():
    main, web = with_classes(Rows(4), 'ab'), with_classes(Rows(4, 'web'), 'abc')
    train_cfg = by_iter(2, sources=dict(web=dict(dataset=web)), classes='union')
    assert len(net(train(train_cfg, dict(loader(), dataset=main))).seen) == 4


def test_classes_need_a_main_with_names():
    with pytest.raises(
        ConfigError, match="classes, but the labels of source 'main' have no"
    ):
        train(by_iter(classes='union'))


def test_a_head_with_no_config_is_refused_too():
    with pytest.raises(ConfigError, match='4 classes.*head.num_classes is 3. Build it'):
        run(letters('dca'), classes='union')


def test_each_task_has_the_classes_of_its_main_source():
    tasks = dict(main=classifier(3), web=classifier(2))
    model = dict(type='OmniModel', tasks=tasks, routes=dict(more='web'))
    sources = dict(more=letters('de'), web=letters('ed'))
    runner = train(by_iter(3, sources=sources), letters('abc'), model=model)
    assert net(runner).tasks['web'].trained == {('e', 0), ('d', 1)}


def test_an_ema_starts_from_the_rows_that_are_carried_over():
    saver = dict(type='CheckpointHook', by_epoch=False, interval=40)
    first, seen = run(letters('ba'), checkpoint=saver), []
    hooks = [
        dict(type='EMAHook'),
        Do(before_train=lambda r: seen.append(r.val_loop.run())),
    ]
    options = dict(load_from=f'{first.work_dir}/iter_40.pth', hooks=hooks)
    run(letters('d'), 4, 1, classes=list('dcba'), **options)
    assert seen == [dict(hits=1)]


def test_beside_stock_loops_the_hook_refuses_a_set_in_another_order():
    with pytest.raises(ConfigError, match="Give val_cfg type='OmniValLoop'"):
        train(
            dict(by_epoch=False, max_iters=2),
            letters('abc'),
            [dict(type='OmniEvalHook')],
            model=classifier(3),
            val_cfg={},
            val_dataloader=letters('cab'),
            val_evaluator=dict(type='Hits'),
        )


def released_run(labels=None, **options):
    """The run that wrote the fixtures, in releases that did not map web."""
    web = letters('cab', **(dict(labels=labels) if labels else {}))
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=3)
    train_cfg = by_iter(6, sources=dict(web=web))
    return train(train_cfg, letters('abc'), (), saver, model=classifier(3), **options)


@pytest.mark.parametrize('version', [1, 2])
def test_a_released_run_whose_source_was_not_mapped_resumes(version):
    path = shutil.copytree(FIXTURES / f'unmapped_{version}', 'stored')
    resumed = dict(resume=True, load_from=f'{path}/iter_3.pth')
    runner = released_run(**resumed)
    assert net(runner).trained == {('a', 0), ('b', 1), ('c', 2)}
    assert "train_cfg = dict(sources={'web': dict(labels='own')})" in log_of(runner)

    runner = released_run('own', **resumed)
    expected = CheckpointLoader.load_checkpoint(f'{path}/iter_6.pth')['state_dict']
    torch.testing.assert_close(dict(net(runner).state_dict()), dict(expected))
    assert 'go by name' not in log_of(runner)


def test_a_released_run_resumes_though_its_drops_now_leave_other_rows():
    path = shutil.copytree(FIXTURES / 'unmapped_2', 'stored')
    runner = released_run(dict(c=None), resume=True, load_from=f'{path}/iter_3.pth')
    assert "'web' starts a new pass, since its size went from 6 to 4" in log_of(runner)
