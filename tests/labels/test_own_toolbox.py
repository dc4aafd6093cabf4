"""A user's own dataset, metric and head, registered as a toolbox's are."""

import re

import pytest
import torch
from mmengine.registry import DATASETS, METRICS, MODELS
from torch import nn

from mmext_omni import ConfigError, eval_history
from mmext_omni.toolboxes import (
    ClassLayer,
    LabelList,
    MetricRules,
    Toolbox,
    register_toolbox,
)
from tests.support.toy_classes import (
    Hits,
    LetterClassifier,
    Letters,
    classifier,
    letters,
    rows_of,
)
from tests.support.toys import Do, by_iter, log_of, net, source, train


@DATASETS.register_module()
class Backwards(Letters):
    """Numbers its classes from the end of the list in its metainfo."""

    def load_data_list(self):
        return rows_of(self.metainfo['classes'][::-1], self.size)


class BackwardsFormat(LabelList):
    def true_metainfo(self, dataset):
        return dict(classes=dataset.metainfo['classes'][::-1])


@METRICS.register_module()
class CountsClasses(Hits):
    count = None

    def compute_metrics(self, results):
        return dict(count=self.count)


class CountRules(MetricRules):
    def overrides(self, metric, classes):
        return dict(count=len(classes.labelled))


@MODELS.register_module()
class WithTable(LetterClassifier):
    def __init__(self, head):
        super().__init__(head)
        self.table = nn.Linear(2, head['num_classes'])


@pytest.fixture
def register():
    yield lambda **tables: register_toolbox(Toolbox('mine', **tables))
    register_toolbox(Toolbox('mine'))


@pytest.mark.parametrize('key', [Backwards, 'tests.Backwards'])
def test_a_dataset_is_numbered_as_its_format_says(register, key):
    register(datasets={key: BackwardsFormat()})
    cfg = by_iter(3, sources=dict(web=letters('abc', 'Backwards')))
    runner = train(cfg, letters('abc'), model=classifier(3))
    assert net(runner).trained == {('a', 0), ('b', 1), ('c', 2)}


def test_a_metric_is_fitted_as_its_rules_say(register):
    register(metrics={CountsClasses: CountRules()})
    runner = train(
        by_iter(1),
        letters('abc'),
        model=classifier(3),
        val_cfg=dict(type='OmniValLoop'),
        val_dataloader=letters('ca'),
        val_evaluator=dict(type='CountsClasses'),
    )
    assert eval_history(runner)[-1]['metrics'] == dict(count=2)


def test_the_rows_of_a_layer_are_carried_over_by_name(register):
    register(class_layers=[ClassLayer('table')])
    model, saver = dict(classifier(3), type='WithTable'), dict(type='CheckpointHook')
    first = train(by_iter(1), letters('abc'), checkpoint=saver, model=model)
    first.save_checkpoint('.', 'abc.pth')
    loaded = []
    look = Do(before_train=lambda runner: loaded.append(net(runner).table.bias.clone()))
    train(by_iter(1), letters('cab'), [look], model=model, load_from='abc.pth')
    assert torch.equal(loaded[0], net(first).table.bias[[2, 0, 1]])


def test_a_row_without_its_list_is_refused():
    with pytest.raises(
        ConfigError, match="parts_with_other_classes is 'rpn'. Give a list"
    ):
        Toolbox('mine', parts_with_other_classes='rpn')
    with pytest.raises(ConfigError, match='class_layers is ClassLayer'):
        Toolbox('mine', class_layers=ClassLayer('table'))


@pytest.mark.parametrize(
    ('tables', 'message'),
    [
        (dict(class_layers=['table']), "has 'table'. Give an instance of ClassLayer"),
        (dict(datasets={Backwards: BackwardsFormat}), 'an instance of DatasetFormat'),
        (dict(metrics={'Hits': CountRules()}), "'Hits' names no class"),
    ],
)
def test_a_row_of_the_wrong_kind_is_refused(tables, message):
    with pytest.raises(ConfigError, match=f"toolbox 'mine': .*{message}"):
        Toolbox('mine', **tables)


def test_the_log_tells_of_sources_whose_labels_have_no_names():
    log = log_of(train(by_iter(1, sources=dict(web=source(4, 'web')))))
    assert re.search(r'web +Rows +\S+ +no names\n', log)
