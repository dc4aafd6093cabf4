"""The rules in fp16, where mmcv has kernels of its own for some losses."""

import pytest

from tests.support.toolboxes.partial import (
    BLUE,
    CLASS_LAYERS,
    CONCAT,
    GREEN,
    RED,
    detection,
    gradients,
    only_background,
    pushed_down,
    segmentation,
)
from tests.support.toys import needs_gpu

pytestmark = [
    needs_gpu,
    pytest.mark.parametrize('mix', [None, CONCAT], ids=['in turn', 'mixed']),
]


def finite_gradients(cfg, pattern):
    cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale=1.0)
    found = gradients(cfg, pattern)
    assert all(one.isfinite().all() for source in found.values() for one in source)
    return found


@pytest.mark.parametrize('name', CLASS_LAYERS)
def test_a_detectors_background_lowers_no_unknown_class(name, mix):
    pattern, width = CLASS_LAYERS[name]
    found = finite_gradients(detection(name, with_objects=False, mix=mix), pattern)
    assert pushed_down(found['main'], width) == {RED, GREEN}
    assert pushed_down(found['web'], width) == {BLUE}


@pytest.mark.parametrize('name', ['yolox', 'faster_rcnn'])
def test_objectness_has_a_finite_gradient(name, mix):
    found = finite_gradients(detection(name, mix=mix), r'conv_obj\.\d|rpn_cls')
    assert all(any(one.any() for one in source) for source in found.values())


def test_a_coarse_object_raises_each_of_its_classes(mix):
    cfg = detection('retinanet', mix=mix)
    cfg.train_cfg.sources.web.update(labels=dict(blue=('green', 'blue')), absent='all')
    found = finite_gradients(cfg, 'retina_cls')
    assert pushed_down([-one for one in found['web']]) == {GREEN, BLUE}


def test_a_segmentors_background_lowers_no_unknown_class(mix):
    cfg = only_background(segmentation('deeplabv3', mix=mix))
    assert pushed_down(finite_gradients(cfg, 'conv_seg')['web']) == {BLUE}
