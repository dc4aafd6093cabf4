"""Tied modules run once where tasks would compute the same, and only there."""

from collections import Counter

import pytest
import torch
from mmengine.registry import MODELS

from mmext_omni.predict.one_pass import OnePass
from tests.support import toy_tasks
from tests.support.toy_tasks import headed, omni

SOURCES = dict(main='main', web='web')


def passes(model, inputs=(1, 1)):
    """How often each kind of layer runs for the second image, after the first."""
    one_pass, counts = OnePass(model.eval(), SOURCES), Counter()

    def features(task, image):
        with model.serving(task):
            return model.task_models[task].backbone(image)

    for image in torch.randn(2, 4, 3):
        expected = [features(task, image * n) for task, n in zip(SOURCES, inputs)]
        with torch.profiler.profile() as profile, one_pass.one_image():
            found = [features(task, image * n) for task, n in zip(SOURCES, inputs)]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        counts = Counter(event.name for event in profile.events())
    return tuple(counts[f'aten::{name}'] for name in ('linear', 'batch_norm', 'tanh'))


def test_the_same_module_runs_once():
    assert passes(MODELS.build(omni())) == (1, 1, 1)


def test_other_inputs_run_twice():
    assert passes(MODELS.build(omni()), inputs=(1, 2)) == (2, 2, 2)


def test_with_other_settings_the_layers_before_them_run_once():
    assert passes(MODELS.build(omni(web=headed(gain=2)))) == (1, 2, 2)


@pytest.mark.parametrize('owner', ['task_norms', 'norms'])
def test_other_statistics_run_twice(owner):
    model = MODELS.build(omni(separate_norm=['web'] * (owner == 'norms')))
    model.state_dict()[f'{owner}.web.backbone%2Enorm.running_mean'].add_(1)
    assert passes(model) == (1, 2, 2)


@MODELS.register_module('Namesake')
class Trunk(toy_tasks.Trunk):
    """Has the name and the settings of the other, and overwrites what it is given."""

    def forward(self, inputs):
        return self.norm(self.linear(inputs).neg_()).tanh_()


def test_a_class_that_only_looks_the_same_keeps_its_own_result():
    web = dict(headed(), backbone=dict(type='Namesake'))
    assert passes(MODELS.build(omni(web=web)))[:2] == (2, 2)
