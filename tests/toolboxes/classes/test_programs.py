"""Training, tests, the toolboxes' scripts, the preview and the export agree."""

import json
import re
import shutil
from pathlib import Path

import pytest
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.runner import CheckpointLoader, Runner

from mmext_omni import ConfigError, preview_schedule
from mmext_omni.cli import export
from mmext_omni.cli import test as test_command
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import (
    ALL,
    VAL,
    edit_json,
    only_main,
    pasted,
    sources_of,
    trained,
)
from tests.support.toolboxes.configs import narrowed, with_oracle
from tests.support.toolboxes.running import run_script, runner_of
from tests.support.toolboxes.tasks import three_tasks
from tests.support.toys import log_of

FOUR = (*data.MAIN, 'yellow')


def union(make=with_oracle):
    """Only the train loop is ours, and main's validation file is in reverse."""
    cfg = make('retinanet')
    data.write_boxes(web=('yellow', 'red'))
    data.write_coco(VAL, 'data/coco/val2017', 3, data.MAIN[::-1])
    cfg.train_cfg.classes, cfg.val_cfg, cfg.test_cfg = (
        'union',
        {},
        dict(type='TestLoop'),
    )
    if make is with_oracle:
        cfg.model.update(colours=FOUR, bbox_head=dict(num_classes=4))
    return cfg


def score_of_last_test(folder):
    *_, last = sorted(Path(folder).glob('*/eval_history.jsonl'))
    return json.loads(last.read_text())['metrics']['test/coco/bbox_mAP']


def omni_test(*flags):
    test_command.main(['small.py', 'run/iter_8.pth', '--work-dir', 'out', *flags])
    return score_of_last_test('out')


def toolbox_test():
    flags = '--work-dir', 'out', '--out', 'results.pkl'
    run_script('mmdet', 'test.py', 'small.py', 'run/iter_8.pth', *flags)
    assert Path('results.pkl').exists()
    return score_of_last_test('out')


def validate():
    cfg = Config.fromfile('small.py')
    cfg.load_from = 'run/iter_8.pth'
    return runner_of(cfg).val()['coco/bbox_mAP']


SCORERS = dict(
    omni_test=omni_test,
    omni_test_val=lambda: omni_test('--val'),
    toolbox_test=toolbox_test,
    validate=validate,
)


@pytest.mark.parametrize('scorer', SCORERS)
@pytest.mark.parametrize('training_data', ['there', 'gone'])
def test_every_program_gives_the_score_of_training(scorer, training_data):
    (cfg := union()).dump('small.py')
    assert trained(cfg)[1]['coco/bbox_mAP'] == 1
    if training_data == 'gone':
        shutil.rmtree('data/web')
        Path('data/coco/annotations/instances_train2017.json').unlink()
    assert SCORERS[scorer]() == 1


def test_the_dumped_config_names_the_loops_that_map():
    trained(union())
    (dump,) = Path('run').glob('*.py')
    cfg = Config.fromfile(dump)
    assert (cfg.val_cfg.type, cfg.test_cfg.type) == ('OmniValLoop', 'OmniTestLoop')


def omni_test_with_traceback():
    omni_test('--traceback')


MISTAKES = dict(
    source=(
        {'train_cfg.classes': data.MAIN, 'model.bbox_head.num_classes': 3},
        "source 'web': the model has no class 'yellow'",
    ),
    head=(
        {'model.bbox_head.num_classes': 3},
        r'model = dict\(bbox_head=dict\(num_classes=4\)\)',
    ),
    test_set=(
        {'test_dataloader.labels': dict(red='pink')},
        "the model has no class 'pink'",
    ),
)
PROGRAMS = dict(
    train=lambda: runner_of(Config.fromfile('small.py')).train(),
    validate=validate,
    omni_test=omni_test_with_traceback,
    toolbox_test=toolbox_test,
    preview=lambda: preview_schedule('small.py', dataset_size=8),
)


@pytest.mark.parametrize('mistake', MISTAKES)
def test_every_program_refuses_the_same_configs(mistake):
    trained(cfg := union())
    change, message = MISTAKES[mistake]
    cfg.merge_from_dict({**change, 'test_cfg.type': 'OmniTestLoop'})
    cfg.dump('small.py')
    for program in PROGRAMS.values():
        with pytest.raises(ConfigError, match=message):
            program()


def test_the_preview_counts_the_rows_that_training_has_and_shows_the_classes():
    cfg = with_oracle('resnet', write_data=False)
    data.write_folders(web=('grey', 'red', 'blue'))
    for loop in (cfg.train_cfg, cfg.val_cfg, cfg.test_cfg):
        loop.sources.web.labels = dict(grey=None)
    cfg.train_cfg.mix = dict(type='WeightedMix', weights='size')
    schedule = preview_schedule(cfg)
    assert [one.rows for one in schedule.sources] == [8, 4]
    assert re.search(r'dropped +grey +grey +grey', schedule.summary())
    shutil.rmtree('data')
    notes = preview_schedule(cfg, dataset_size=dict(main=8, web=4)).notes
    assert "check of the classes of source 'main' (there is no data/train)" in str(
        notes
    )


def test_the_lines_to_paste_cover_lists_of_heads_and_the_preprocessor():
    cfg = only_main(narrowed('retinanet'))
    cfg.model = get_config(
        'mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py'
    ).model
    cfg.model.backbone.update(depth=18, init_cfg=None)
    with pytest.raises(
        ConfigError, match='roi_head.bbox_head.2.num_classes is 80'
    ) as caught:
        sources_of(cfg)
    head = runner_of(pasted(cfg, caught.value)).train_loop.runner.model.roi_head
    assert [one.num_classes for one in (*head.bbox_head, *head.mask_head)] == [3] * 6
    assert head.bbox_head[2].bbox_coder.stds[0] == 0.033

    cfg = narrowed('resnet')
    cfg.train_cfg.update(classes=FOUR, max_epochs=1)
    with pytest.raises(
        ConfigError, match='data_preprocessor.num_classes is 3'
    ) as caught:
        sources_of(cfg)
    preprocessor = trained(pasted(cfg, caught.value))[0].model.data_preprocessor
    assert (preprocessor.num_classes, preprocessor.to_rgb) == (4, True)


@pytest.mark.parametrize('task', ['seg', 'cls'])
def test_the_preview_refuses_the_head_of_any_task(task):
    cfg = three_tasks()
    own = dict(
        seg=dict(decode_head=dict(num_classes=7)), cls=dict(head=dict(num_classes=7))
    )
    cfg.model.tasks[task].update(own[task])
    for program in (preview_schedule, sources_of):
        with pytest.raises(
            ConfigError, match=rf'model = dict\(tasks=dict\({task}=dict\('
        ):
            program(cfg)


@pytest.mark.parametrize(
    ('shared', 'first_label'),
    [('bbox_head', 2), ('bbox_head.retina_cls', 2), ('backbone', 0)],
)
def test_tasks_that_share_a_head_share_its_classes(shared, first_label):
    cfg = narrowed('retinanet')
    tasks = dict(main=cfg.model, web=dict(like='main'))
    cfg.model = dict(type='OmniModel', tasks=tasks, shared=[shared])
    assert sources_of(cfg)['web'].get_cat_ids(0)[0] == first_label  # blue


def export_to(folder, *flags):
    export.main(['small.py', 'run/iter_8.pth', '--out', folder, *flags])
    return Config.fromfile(f'{folder}/config.py')


def test_an_export_passes_over_only_what_the_toolbox_cannot_score(capsys):
    cfg = with_oracle('retinanet')
    cfg.val_dataloader.dataset.metainfo = dict(classes=data.WEB)
    data.write_coco('data/web/same.json', 'data/web/same', 3, data.MAIN)
    same = dict(cfg.web_val, ann_file='same.json', data_prefix=dict(img='same'))
    cfg.val_cfg.sources.same = dict(
        like='main', dataloader=dict(dataset=same), labels='by_name'
    )
    cfg.dump('small.py')
    assert trained(cfg)[0].model.trained == ALL
    capsys.readouterr()
    exported = export_to('same', '--source', 'same')
    assert exported.test_dataloader.dataset.metainfo.classes == data.MAIN
    assert runner_of(exported).test()['coco/bbox_mAP'] == 1
    assert 'Passed over' not in capsys.readouterr().out
    assert (
        export_to('web', '--source', 'web').test_dataloader.dataset.data_root
        == 'data/coco/'
    )
    assert (
        "Passed over evaluation set 'web' of val_cfg: its classes"
        in capsys.readouterr().out
    )


@pytest.mark.parametrize('written_by', ['omni', 'stock'])
def test_an_export_has_the_true_names(written_by):
    cfg = only_main(with_oracle('retinanet'))
    cfg.train_dataloader.dataset.metainfo = dict(classes=data.WEB)
    if written_by == 'stock':
        cfg.train_cfg = dict(by_epoch=True, max_epochs=2)
    cfg.dump('small.py')
    runner_of(cfg).train()
    export_to('out')
    meta = CheckpointLoader.load_checkpoint('out/model.pth')['meta']
    assert meta['dataset_meta']['classes'] == data.MAIN


@pytest.mark.slow
def test_the_export_of_a_union_serves_an_inferencer_and_no_test(capsys):
    from mmdet.apis import DetInferencer

    cfg = union(narrowed)
    cfg.model.bbox_head.num_classes, cfg.custom_imports.imports = 4, ['mmext_omni']
    cfg.dump('small.py')
    trained(cfg)
    exported = export_to('out')
    assert 'Passed over the main evaluation set' in capsys.readouterr().out
    inferencer = DetInferencer('out/config.py', 'out/model.pth', device='cpu')
    assert inferencer.model.dataset_meta['classes'] == FOUR
    assert inferencer('data/web/images/0.jpg')['predictions'][0]['labels']
    with pytest.raises(ValueError, match='test_evaluator'):
        Runner.from_cfg(Config(dict(exported, work_dir='out')))


def test_an_export_under_other_classes_than_were_trained_is_refused(capsys):
    cfg = only_main(with_oracle('retinanet'))
    cfg.model.colours = data.WEB
    cfg.dump('small.py')
    cfg.train_cfg.classes = data.WEB
    trained(cfg)
    with pytest.raises(SystemExit):
        export_to('out')
    assert f'classes={list(data.WEB)}' in capsys.readouterr().err


@pytest.mark.parametrize('flaw', ['ids are not sorted', 'white space'])
def test_an_export_passes_over_a_file_that_mmdet_misreads(flaw, capsys):
    def spoil(content):
        if flaw == 'white space':
            content['categories'][0]['name'] += ' '
            return
        for one in content['categories']:
            one['id'] = 4 - one['id']
        for one in content['annotations']:
            one['category_id'] = 4 - one['category_id']

    cfg = only_main(with_oracle('retinanet'))
    cfg.test_evaluator.classwise = cfg.val_evaluator.classwise = True
    edit_json(VAL, spoil)
    cfg.dump('small.py')
    trained(cfg)
    assert export_to('out').test_evaluator is None
    assert flaw in capsys.readouterr().out


def test_labels_beside_a_stock_loop_are_said_to_need_ours_in_a_test_script():
    cfg = only_main(with_oracle('retinanet'))
    cfg.test_dataloader.labels = dict(red=None)
    assert "unless test_cfg has type='OmniTestLoop'" in log_of(trained(cfg)[0])
