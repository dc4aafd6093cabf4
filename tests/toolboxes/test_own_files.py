"""No copy reads main's files, and no set's metric writes over main's."""

from pathlib import Path

import pytest
from mmengine.fileio import load
from mmengine.hub import get_config

from mmext_omni import ConfigError
from mmext_omni.evaluation.output_paths import with_own_outputs
from mmext_omni.sources.annotations import retarget_evaluator
from mmext_omni.sources.set_entries import SetLikeResolver
from tests.support.toolboxes.configs import with_oracle
from tests.support.toolboxes.running import runner_of

MPII = 'mmpose::body_2d_keypoint/rtmpose/mpii/rtmpose-m_8xb64-210e_mpii-256x256.py'


@pytest.mark.parametrize(
    'change', [dict(data_root='data/web'), dict(ann_file='b.json')]
)
def test_a_copy_of_mpii_must_name_its_own_head_boxes(change):
    cfg, web = get_config(MPII), dict(like='main', dataloader=dict(dataset=change))
    main = dict(dataloader=cfg.val_dataloader, evaluator=cfg.val_evaluator)
    likes = SetLikeResolver(main, {}, None, 'val')
    with pytest.raises(ConfigError, match=r"keep headbox_file='data/mpii/.*\.mat'"):
        likes.complete(web)
    web['dataloader']['dataset'] = dict(change, headbox_file='own.mat')
    assert likes.complete(web)['dataloader']['dataset']['headbox_file'] == 'own.mat'


def test_a_copy_of_avas_metric_must_name_its_own_excluded_frames():
    metric = dict(type='AVAMetric', ann_file='a.csv', label_file='actions.pbtxt')
    old, new = dict(ann_file='a.csv'), dict(ann_file='b.csv')
    assert retarget_evaluator(metric, old, new) == dict(metric, ann_file='b.csv')
    with pytest.raises(ConfigError, match=r"exclude_file='skip\.csv'"):
        retarget_evaluator(dict(metric, exclude_file='skip.csv'), old, new)


def test_each_set_dumps_its_own_proposals():
    cfg = with_oracle('retinanet')
    cfg.val_evaluator = dict(type='DumpProposals', output_dir='out')
    cfg.val_cfg.sources.again = dict(like='web')
    runner_of(cfg).val()
    counts = {str(path): len(load(path)) for path in Path('out').rglob('*.pkl')}
    assert counts == {
        'out/proposals.pkl': 3,
        'out/web/proposals.pkl': 5,
        'out/again/proposals.pkl': 5,
    }


def test_each_set_has_its_own_folder_of_cityscapes_instances():
    cfg = with_oracle('retinanet')
    metric = dict(type='CityScapesMetric', outfile_prefix='out', format_only=True)
    cfg.val_evaluator = metric
    folders = [
        s.evaluator.metrics[0].outfile_prefix for s in runner_of(cfg).val_loop.sets
    ]
    assert folders == ['out/results', 'out_web/results']
    assert all(Path(folder).is_dir() for folder in folders)


@pytest.mark.parametrize(
    ('written', 'prefix'),
    [(None, 'out/web/main'), ('out/own', 'out/web/own'), ('far/own', 'far/own')],
)
def test_each_set_has_its_own_folder_of_posetrack_sequences(written, prefix):
    main = dict(type='mmpose.PoseTrack18Metric', outfile_prefix='out/main')
    own = dict(outfile_prefix=written) if written else {}
    metric = with_own_outputs(dict(main, **own), 'web', main, own)
    assert metric['outfile_prefix'] == prefix
