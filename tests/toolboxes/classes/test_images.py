"""Classification: folders, label lists, and several labels an image."""

import json
import shutil
from pathlib import Path

import pytest
from mmcv.transforms import BaseTransform
from mmpretrain.datasets import BaseDataset

from mmext_omni import ConfigError
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import (
    ALL,
    only_main,
    pasted,
    set_labels,
    sources_of,
    trained,
)
from tests.support.toolboxes.configs import narrowed, with_oracle
from tests.support.toolboxes.running import runner_of

TOP1, WEB_TOP1 = 'accuracy/top1', 'web/accuracy/top1'
SORTED = ('blue', 'green', 'red')


def classifier(web=('green', 'red'), colours=None):
    cfg = with_oracle('resnet', write_data=False)
    data.write_folders(web=web)
    cfg.model.colours = colours
    return cfg


def test_folders_go_by_name_whatever_the_config_says():
    cfg = classifier()
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.metainfo = dict(classes=data.MAIN)
    runner, metrics = trained(cfg)
    assert runner.model.trained == ALL
    assert metrics[TOP1] == metrics[WEB_TOP1] == 100
    assert runner.train_dataloader.dataset.metainfo['classes'] == SORTED


@pytest.mark.parametrize('where', ['set', 'main', 'stock loop'])
@pytest.mark.parametrize(('compete', 'accuracy'), [(None, 50), ('own', 100)])
def test_a_folder_that_lacks_a_class(where, compete, accuracy, monkeypatch):
    def predict(self, sample):  # on red, it prefers blue
        scores = [0.6, 0.1, 0.3] if 'red' in sample.img_path else [0.1, 0.8, 0.1]
        return sample.set_pred_score(scores).set_pred_label(scores.index(max(scores)))

    cfg = classifier()
    monkeypatch.setattr('tests.support.toolboxes.oracles.Oracle.predict', predict)
    entry = cfg.val_cfg.sources.web
    if where != 'set':
        shutil.rmtree('data/val/blue')
        entry = (cfg if where == 'main' else only_main(cfg)).val_dataloader
    entry.update(dict(compete=compete) if compete else {})
    assert trained(cfg)[1][WEB_TOP1 if where == 'set' else TOP1] == accuracy


def test_a_macro_average_is_over_the_classes_of_the_set():
    cfg = classifier(colours=('red', 'green', 'blue'))  # which calls red blue
    cfg.val_cfg.sources.web.evaluator = [dict(type='SingleLabelMetric')]
    metrics = runner_of(cfg).val()
    assert metrics['web/single-label/recall'] == pytest.approx(50)
    assert metrics['web/single-label/f1-score'] == pytest.approx(50)


def test_drops_and_merges():
    cfg = classifier(('grey', 'scarlet', 'red'))
    set_labels(cfg, dict(scarlet='red', grey=None))
    wrapped = dict(type='RepeatDataset', times=2, dataset=cfg.train_dataloader.dataset)
    cfg.train_dataloader.dataset = wrapped
    runner, metrics = trained(cfg)
    assert len(runner.train_loop.datasets['web']) == 2 * 4
    assert (runner.model.trained, metrics[WEB_TOP1]) == (ALL, 100)


def test_a_sampler_by_class_sees_the_mapped_labels():
    cfg = classifier(('scarlet', 'red', 'green'))
    set_labels(cfg, dict(scarlet='red'))
    assert sources_of(cfg)['web'].get_gt_labels().tolist() == [1, 1, 2, 2, 2, 2]


def test_the_folders_that_tools_leave_behind_are_no_classes():
    cfg = classifier()
    cfg.train_cfg.classes = 'union'
    for folder in ('train', 'web/train', 'web/val'):
        Path(f'data/{folder}/.ipynb_checkpoints').mkdir()
    data.save('data/web/train/__MACOSX/red/._0.jpg', data.noise(0))
    runner, metrics = trained(cfg)
    assert runner.train_dataloader.dataset.metainfo['classes'] == SORTED
    assert (runner.model.trained, metrics[WEB_TOP1]) == (ALL, 100)


def test_folders_with_ids_are_known_by_the_titles_of_mains():
    cfg = classifier()
    cfg.train_dataloader.dataset.classes = titles = ['sky', 'grass', 'rose']
    cfg.val_dataloader.dataset.classes = cfg.test_dataloader.dataset.classes = titles
    runner, metrics = trained(cfg)
    assert list(runner.train_loop.datasets['web'].metainfo['classes']) == titles
    assert (runner.model.trained, metrics[WEB_TOP1]) == (ALL, 100)


def with_lists(lines='red/1.jpg 0\ngreen/0.jpg 1'):
    cfg = classifier()
    Path('data/train/list.txt').write_text('red/0.jpg 2\ngreen/1.jpg 1\nblue/2.jpg 0')
    Path('data/web/train/list.txt').write_text(lines)
    cfg.train_dataloader.dataset.update(
        ann_file='list.txt', metainfo=dict(classes=SORTED)
    )
    return cfg, cfg.train_cfg.sources.web.dataset


def test_a_label_list_must_name_its_classes():
    cfg, web = with_lists()
    with pytest.raises(ConfigError, match="'web': like copied its class names"):
        sources_of(cfg)
    web.classes = ['red', 'green']  # which wins over the copied metainfo
    assert trained(cfg)[0].model.trained == ALL


def test_a_label_with_no_name_is_refused():
    cfg, web = with_lists('red/1.jpg 1\ngreen/0.jpg 2')
    web.classes = ['red', 'green']
    with pytest.raises(ConfigError, match='web/train/list.txt has the label 2'):
        sources_of(cfg)


def test_names_on_one_side_only_are_refused():
    cfg, web = with_lists()
    cfg.train_dataloader.dataset.update(ann_file='', metainfo=None)
    web.ann_file = 'list.txt'
    with pytest.raises(ConfigError, match="'web': its labels have no names"):
        sources_of(cfg)
    cfg.train_dataloader.dataset.ann_file, web.ann_file = 'list.txt', ''
    with pytest.raises(ConfigError, match="'web'.*those of the main source have none"):
        sources_of(cfg)


def test_mains_validation_list_has_mains_numbers():
    cfg = only_main(classifier(colours=data.MAIN))
    Path('data/val/list.txt').write_text('red/0.jpg 2\ngreen/1.jpg 1\nblue/2.jpg 0')
    cfg.val_dataloader.dataset.ann_file, cfg.train_cfg.classes = 'list.txt', data.MAIN
    assert trained(cfg)[1][TOP1] == 100


def test_an_unlabelled_source_needs_no_classes():
    cfg = classifier(('grey', 'yellow'))
    cfg.train_cfg.sources.web.dataset.with_label = False
    cfg.val_cfg.sources = cfg.test_cfg.sources = {}
    assert len(sources_of(cfg)['web']) == 6


def test_several_labels_an_image_are_scored_in_the_sets_classes():
    cfg = classifier()
    rows = [('red/1', [0, 2]), ('green/0', [1]), ('red/3', [0]), ('green/2', [2])]
    content = dict(
        metainfo=dict(classes=['red', 'green', 'grey']),
        data_list=[dict(img_path=f'{path}.jpg', gt_label=n) for path, n in rows],
    )
    dataset = dict(
        type='MultiLabelDataset', data_root='data/web/val', ann_file='a.json'
    )
    Path('data/web/val/a.json').write_text(json.dumps(content))
    cfg.train_cfg.sources.web.update(dataset=dataset, labels=dict(grey=None))
    web = sources_of(cfg)['web']
    assert [web.get_cat_ids(row) for row in range(len(web))] == [[2], [1], [2]]
    cfg.val_cfg.sources.web.update(
        dataloader=dict(dataset=dataset),
        evaluator=[dict(type='AveragePrecision', average=None)],
        labels=dict(grey=None),
    )
    # The last image stays, as one without green.
    red, green = runner_of(cfg).val()['web/multi-label/AP_classwise']
    assert red == 100 and green in (50, 100)


def test_more_guesses_than_classes_compete_are_refused():
    cfg = classifier()
    cfg.val_cfg.sources.web.evaluator = dict(topk=(1, 3))
    assert runner_of(cfg).val()['web/accuracy/top3'] == 100
    cfg.val_cfg.sources.web.compete = 'own'
    with pytest.raises(ConfigError, match=r"'web'.*topk=\(1, 3\).*in 2 classes"):
        runner_of(cfg).val()


def test_compete_is_for_classification():
    cfg = with_oracle('retinanet')
    cfg.val_cfg.sources.web.compete = 'own'
    with pytest.raises(ConfigError, match="'web'.*compete is for classification"):
        runner_of(cfg).train()


def test_a_multi_label_metric_beside_accuracy_is_over_the_sets_classes():
    cfg = classifier()
    kinds = 'Accuracy', 'AveragePrecision', 'MultiLabelMetric'
    cfg.val_cfg.sources.web.evaluator = [dict(type=kind) for kind in kinds]
    scores = {k: v for k, v in runner_of(cfg).val().items() if k.startswith('web/')}
    assert len(scores) == 5 and set(scores.values()) == {100}


def test_a_list_in_other_letters_names_the_folders_and_does_not_go_by_place():
    cfg = classifier()
    for loader in (cfg.train_dataloader, cfg.val_dataloader, cfg.test_dataloader):
        loader.dataset.classes = ['Red', 'Green', 'Blue']
    assert sources_of(cfg)['main'].metainfo['classes'] == ('Blue', 'Green', 'Red')


def test_a_list_beside_mains_over_other_images_must_name_its_classes():
    cfg, _ = with_lists()
    Path('data/train/web.txt').write_text('red/1.jpg 0\ngreen/0.jpg 1')
    cfg.train_cfg.sources.web.dataset = dict(
        ann_file='web.txt', data_prefix='../web/train'
    )
    with pytest.raises(ConfigError, match="'web': like copied its class names"):
        sources_of(cfg)


def label_from_path(row):
    return dict(row, gt_label=int('green' in row['img_path']))


class Unlabelled(BaseDataset):
    METAINFO = dict(classes=('red', 'green'))

    def load_data_list(self):
        return [dict(img_path=str(x)) for x in Path(self.data_root).glob('*/*.jpg')]


class LabelsLate(Unlabelled):
    def get_data_info(self, row):
        return label_from_path(super().get_data_info(row))


class LabelFromPath(BaseTransform):
    def transform(self, results):
        return label_from_path(results)


def test_labels_that_are_made_after_the_rows_are_mapped_or_refused():
    cfg = classifier()
    pipeline = cfg.train_dataloader.dataset.pipeline
    own = dict(_delete_=True, ann_file='', data_root='data/web/train')
    web = cfg.train_cfg.sources.web
    web.dataset = dict(own, type=LabelsLate, pipeline=pipeline)
    assert trained(cfg)[0].model.trained == ALL
    steps = [dict(type=LabelFromPath), *pipeline]
    web.dataset = dict(own, type=Unlabelled, pipeline=steps)
    with pytest.raises(ConfigError, match="'web'.*makes labels.*LabelFromPath"):
        sources_of(cfg)


def test_the_line_to_paste_has_the_weights_and_the_preprocessor_beside_the_model():
    cfg = narrowed('resnet', write_data=False)
    data.write_folders(web=('red', 'yellow'))
    cfg.model.head.loss.update(use_sigmoid=True, pos_weight=[2, 3, 4])
    cfg.train_cfg.classes = 'union'
    with pytest.raises(ConfigError, match='pos_weight has 3 values') as caught:
        sources_of(cfg)
    cfg = pasted(cfg, caught.value)
    assert cfg.model.head.loss.pos_weight == [2, 3, 4, 1]
    assert cfg.data_preprocessor.num_classes == 4
