"""omni-predict gives what each exported task's own inferencer gives."""

import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmengine.config import Config
from mmpose import apis as mmpose
from mmpretrain.apis import ImageClassificationInferencer
from mmseg import apis as mmseg
from PIL import Image

from mmext_omni import ConfigError, OmniPredictor, SampleError
from mmext_omni.cli import export, predict
from tests.support.toolboxes.configs import narrowed
from tests.support.toolboxes.running import runner_of, weights_at
from tests.support.toolboxes.tasks import predictions, three_tasks

RUN = 'three.py', 'run/epoch_1.pth'


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    """Three tasks whose BatchNorm is frozen, so that they can share a pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp('trained'))
        frozen = {f'model.tasks.{t}.backbone.norm_eval': True for t in ('seg', 'cls')}
        cfg = three_tasks(**frozen, **{'train_cfg.max_epochs': 1})
        cfg.train_cfg.val_begin = 9
        cfg.dump('three.py')
        runner_of(cfg).train()
        pixels = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype='uint8')
        cv2.imwrite('wide.png', cv2.resize(pixels, (100, 60)))
    return folder


@pytest.fixture
def run(trained, monkeypatch):
    monkeypatch.chdir(trained)


def assert_same(first, second):
    torch.testing.assert_close(predictions(first), predictions(second), rtol=0, atol=0)


def convolutions(predictor):
    predictor('wide.png')
    with torch.profiler.profile() as profile:
        samples = predictor('wide.png')
    return samples, sum(event.name == 'aten::conv2d' for event in profile.events())


def test_each_task_gives_what_its_export_does(run, tmp_path):
    predictor, files = OmniPredictor(*RUN), {}
    samples, from_array = predictor('wide.png'), predictor(cv2.imread('wide.png'))
    for task, sample in samples.items():
        export.main([*RUN, '--out', str(tmp_path / task), '--task', task])
        files[task] = [str(tmp_path / task / n) for n in ('config.py', 'model.pth')]
        assert_same(sample, from_array[task])
    detector = init_detector(*files['main'], device='cpu')
    assert_same(samples['main'], inference_detector(detector, 'wide.png'))
    assert len(samples['main'].pred_instances)
    inferencers = dict(seg=mmseg.MMSegInferencer, cls=ImageClassificationInferencer)
    for task, kind in inferencers.items():
        found = kind(*files[task])('wide.png', return_datasamples=True)
        assert_same(samples[task], found[0] if task == 'cls' else found)
    assert predictor.metainfo['main']['classes'] == detector.dataset_meta['classes']


def test_on_mains_pipeline_what_is_alike_runs_once(run):
    _, apart = convolutions(OmniPredictor(*RUN))
    predictor = OmniPredictor(*RUN, main_pipeline=True)
    samples, together = convolutions(predictor)
    # The classifier has all 20 of the detector's, and the segmentor the 10 undilated.
    assert apart - together == 30
    assert_same(samples['main'], OmniPredictor(*RUN, tasks='main')('wide.png')['main'])

    # The image is 64 by 38 in an input of 64 by 64.
    detector, segmentor = map(predictor.model.model_for, ('main', 'seg'))
    image = torch.tensor(cv2.resize(cv2.imread('wide.png'), (64, 38))).permute(2, 0, 1)
    inputs = detector.data_preprocessor(dict(inputs=[image], data_samples=None))
    logits = segmentor.encode_decode(inputs['inputs'], [dict(img_shape=(64, 64))])
    expected = torch.nn.functional.interpolate(
        logits[..., :38, :], (60, 100), mode='bilinear'
    )
    torch.testing.assert_close(samples['seg'].seg_logits.data, expected[0])


@pytest.mark.parametrize(
    'step', [dict(type='CenterCrop', crop_size=32), dict(type='Resize', scale=(32, 32))]
)
def test_a_pipeline_that_cannot_be_traced_back_is_refused_for_a_segmentor(run, step):
    steps = Config.fromfile('three.py').test_dataloader.dataset.pipeline
    steps.insert(2, step)
    options = dict(
        main_pipeline=True, cfg_options={'test_dataloader.dataset.pipeline': steps}
    )
    with pytest.raises(
        ConfigError, match=f"task 'seg': mmseg cannot .* {step['type']}"
    ):
        OmniPredictor(*RUN, **options)
    assert (
        'pred_score' in OmniPredictor(*RUN, tasks=['cls'], **options)('wide.png')['cls']
    )


def test_the_command_draws_and_saves_all_that_it_can_read(run, tmp_path, capsys):
    for name in ('a/x.png', 'b/x.png', 'b/ü $1$.JPG'):
        (tmp_path / 'in' / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy('wide.png', tmp_path / 'in' / name)
    (tmp_path / 'in/broken.jpg').write_text('no image')
    (tmp_path / 'in/notes.txt').write_text('no image either')
    with pytest.raises(SystemExit, match='1'):
        predict.main(
            [
                *RUN,
                str(tmp_path / 'in'),
                '--out',
                str(out := tmp_path / 'out'),
            ]
        )
    printed = capsys.readouterr()
    assert 'broken.jpg is no readable image' in printed.err and '3 of 4' in printed.out
    samples, original = OmniPredictor(*RUN)('wide.png'), Image.open('wide.png')
    assert len([path for path in out.rglob('*') if path.is_file()]) == 18
    for task in ('seg', 'cls'):
        picture = Image.open(out / task / 'b/ü $1$.JPG.png')
        assert picture.size == original.size and picture.tobytes() != original.tobytes()
    assert (out / 'seg/a/x.png.pkl').stat().st_size < 60 * 100 * 10  # no logits
    saved = pickle.loads((out / 'seg/a/x.png.pkl').read_bytes())
    assert saved.pred_sem_seg.data.equal(samples['seg'].pred_sem_seg.data)


@pytest.mark.parametrize(
    ('words', 'message'),
    [
        (['gone.jpg'], 'there is no image at'),
        (['wide.png', '--tasks', 'sge'], "Did you mean 'seg'"),
        (['wide.png', '--out', '.'], 'might be overwritten'),
    ],
)
def test_mistakes_are_refused(run, words, message, capsys):
    with pytest.raises(SystemExit, match='2'):
        predict.main([*RUN, '--out', 'results', *words])
    assert message in capsys.readouterr().err and not Path('results').exists()


@pytest.mark.parametrize(
    'kind', [DetInferencer, mmseg.MMSegInferencer, mmseg.init_model]
)
def test_a_toolboxs_inferencer_is_sent_to_the_commands(run, kind):
    with pytest.raises(ConfigError, match='omni-predict CONFIG.*omni-export CONFIG'):
        kind(*RUN)


def test_bare_weights_are_drawn_by_number_and_odd_arrays_are_refused(run, tmp_path):
    torch.save(weights_at(RUN[1]), tmp_path / 'bare.pth')
    predictor = OmniPredictor(RUN[0], tmp_path / 'bare.pth')
    pictures = predictor.draw('wide.png', predictor('wide.png'))
    assert {picture.shape for picture in pictures.values()} == {(60, 100, 3)}
    with pytest.raises(SampleError, match=r'shape \(8, 8, 4\)'):
        predictor(np.zeros((8, 8, 4), 'uint8'))


@pytest.mark.slow
def test_a_plain_pose_model():
    cfg = narrowed('rtmpose')
    cfg.dump('pose.py')
    runner_of(cfg).train()
    image = str(next(Path('data').rglob('*.jpg')))
    predictor = OmniPredictor('pose.py', 'run/iter_8.pth')
    export.main(['pose.py', 'run/iter_8.pth', '--out', 'out'])
    model = mmpose.init_model('out/config.py', 'out/model.pth', 'cpu')
    (expected,), samples = mmpose.inference_topdown(model, image), predictor(image)
    found = samples['main'].pred_instances.keypoints
    np.testing.assert_array_equal(found, expected.pred_instances.keypoints)
    assert predictor.draw(image, samples)['main'].shape == cv2.imread(image).shape
