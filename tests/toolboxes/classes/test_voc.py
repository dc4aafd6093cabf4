"""Boxes in VOC's XML files, each of which names its own objects."""

from pathlib import Path

import pytest
from mmengine.config import Config

from mmext_omni import ConfigError
from mmext_omni.cli import export
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import ALL, only_main, set_labels, trained
from tests.support.toolboxes.configs import with_oracle
from tests.support.toolboxes.running import runner_of

BOX = '<bndbox><xmin>{}</xmin><ymin>9</ymin><xmax>{}</xmax><ymax>48</ymax></bndbox>'
#: As CVAT exports them, with names that are no class.
OBJECT = (
    '<object><attributes><attribute><name>pose</name></attribute></attributes>'
    '<name>{}</name>{}</object>'
)


def write_voc(root, names):
    for number in range(6):
        pixels, objects = data.noise(number), ''
        for place in range(2):
            name, x = names[(number + place) % len(names)], 4 + 48 * place
            pixels[8:48, x : x + 40] = data.RGB[name.strip().lower()]
            objects += OBJECT.format(name, BOX.format(x + 1, x + 40))
        data.save(f'{root}/JPEGImages/{number}.jpg', pixels)
        Path(root, 'Annotations').mkdir(exist_ok=True)
        Path(root, f'Annotations/{number}.xml').write_text(
            f'<annotation><owner><name>a camera</name></owner>{objects}</annotation>'
        )
    Path(root, 'all.txt').write_text('\n'.join(map(str, range(6))))
    prefix = dict(_delete_=True, sub_data_root='')
    return dict(
        type='VOCDataset', data_root=root, ann_file='all.txt', data_prefix=prefix
    )


def beside_coco(names, **model):
    cfg, voc = with_oracle('retinanet'), write_voc('data/VOC2007', names)
    cfg.model.update(model)
    cfg.train_cfg.sources.web.dataset = voc
    for loop in (cfg.val_cfg, cfg.test_cfg):
        loop.sources.web.dataloader.dataset = voc
        loop.sources.web.evaluator = dict(_delete_=True, type='VOCMetric')
    return cfg


def test_a_name_in_the_xml_is_refused_until_it_is_renamed():
    cfg = beside_coco(('blue', 'Red', 'green'))
    with pytest.raises(ConfigError, match=r"(?s)'web'.*labels=\{'Red': 'red'\}"):
        trained(cfg)
    set_labels(cfg, dict(Red='red'))
    runner, metrics = trained(cfg)
    assert len(runner.train_loop.datasets['web'].get_cat_ids(0)) == 2
    assert (runner.model.trained, metrics['web/pascal_voc/mAP']) == (ALL, 1)


def test_white_space_around_a_name_makes_no_difference():
    runner, metrics = trained(beside_coco(('blue', '\n  red\n', 'red')))
    assert (runner.model.trained, metrics['web/pascal_voc/mAP']) == (ALL, 1)


def test_mains_own_xml_is_held_to_its_list():
    cfg = only_main(with_oracle('retinanet'))
    voc = write_voc('data/voc', ('red', 'Red', 'green', 'blue', 'grey'))
    del voc['data_prefix']['_delete_']
    for stage in ('train', 'val', 'test'):
        cfg[f'{stage}_dataloader'].dataset.update(voc, data_prefix=None)
        cfg[f'{stage}_dataloader'].dataset.data_prefix = voc['data_prefix']
    cfg.val_evaluator = cfg.test_evaluator = dict(type='VOCMetric')
    with pytest.raises(ConfigError, match=r"would vanish.*labels=\{'Red': 'red'\}"):
        trained(cfg)
    for stage in ('train', 'val', 'test'):
        cfg[f'{stage}_dataloader'].labels = dict(Red='red')
    runner, metrics = trained(cfg)
    dataset = runner.train_dataloader.dataset
    assert dataset.metainfo['classes'] == data.MAIN
    assert [dataset.get_cat_ids(row) for row in (0, 3)] == [[0, 0], [2]]
    assert metrics['pascal_voc/mAP'] == 1


def test_an_export_scores_it_without_a_map_if_the_names_are_the_models(capsys):
    cfg = beside_coco(('blue', 'red'), colours=('red', 'green', 'green'))
    cfg.dump('small.py')
    score = trained(cfg)[1]['web/pascal_voc/mAP']
    export.main(['small.py', 'run/iter_8.pth', '--out', 'out', '--source', 'web'])
    assert "test_dataloader is evaluation set 'web'" in capsys.readouterr().out
    assert (
        runner_of(Config.fromfile('out/config.py')).test()['pascal_voc/mAP']
        == score
        < 1
    )
