"""`labels` keeps what each label means. tests/toolboxes has the real datasets."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from mmext_omni import ConfigError
from mmext_omni.sources.labels import MainClasses, renumber

from ..toys import Rows, by_iter, loader, train

NAMES = st.lists(st.sampled_from('abcdefg'), min_size=1, unique=True)


def with_classes(names):
    return SimpleNamespace(metainfo=dict(classes=list(names)))


def sample_of(kind, labels):
    labels = torch.tensor(labels, dtype=torch.long)
    fields = dict(
        instances=InstanceData(labels=labels, places=torch.arange(len(labels))),
        sem_seg=PixelData(data=torch.cat([labels, torch.tensor([255])])[None]),
    )
    return BaseDataElement(**{f'{kind}_{key}': one for key, one in fields.items()})


@given(NAMES, NAMES, st.data())
def test_every_label_keeps_its_name(main, own, data):
    targets = {name: data.draw(st.sampled_from([None, *main])) for name in own}
    assume(any(targets.values()) and list(targets.values()) != main)
    renames = {old: new for old, new in targets.items() if old != new}
    labels = data.draw(st.lists(st.integers(0, len(own) - 1)))
    to_main = MainClasses(with_classes(main)).match('web', with_classes(own), renames)
    mapped = to_main(original := sample_of('gt', labels))

    names = [targets[own[label]] for label in labels]
    instances, pixels = mapped.gt_instances, mapped.gt_sem_seg.data.flatten().tolist()
    assert instances.places.tolist() == [n for n, name in enumerate(names) if name]
    assert [main[label] for label in instances.labels] == list(filter(None, names))
    assert [None if label == 255 else main[label] for label in pixels] == [*names, None]
    assert original.gt_instances.labels.tolist() == labels


@given(NAMES, st.data())
def test_a_prediction_goes_back_to_the_sets_own_label(main, data):
    own = data.draw(st.lists(st.sampled_from(main), min_size=1, unique=True))
    assume(own != main)
    to_main = MainClasses(with_classes(main)).match('web', with_classes(own), 'by_name')
    predicted = sample_of('pred', range(len(main)))
    instances = renumber(predicted, to_main.back(None), 'pred_').pred_instances
    pairs = zip(instances.places.tolist(), instances.labels.tolist())
    assert {main[place]: own[label] for place, label in pairs} == dict(zip(own, own))


def test_two_classes_under_one_cannot_be_scored():
    to_main = MainClasses(with_classes('a')).match(
        'web', with_classes('ab'), dict(b='a')
    )
    with pytest.raises(ConfigError, match="gives 'a' and 'b' one class"):
        to_main.back(None)


@pytest.mark.parametrize(
    ('main', 'own', 'labels', 'message'),
    [
        ('ab', 'ba', 'byname', "labels.*'by_name'"),
        ('ab', 'cbd', 'by_name', "main has no class 'c', 'd'"),
        ('ab', 'ba', dict(c='a'), "labels.*'c'"),
        ('ab', 'ba', dict(b=0), "labels has 0 for 'b'"),
        ('ab', 'c', dict(c=None), 'drops every class'),
        ('aab', 'ba', 'by_name', "several classes named 'a'"),
        ('ab', None, 'by_name', 'needs class names.*this one'),
        (None, 'ab', 'by_name', 'needs class names.*main'),
        ('ab', 'ba', 'by_name', 'found no data sample with one of gt_label'),
    ],
)
def test_labels_that_cannot_be_mapped_are_refused(main, own, labels, message):
    datasets = Rows(4), Rows(4)
    for dataset, names in zip(datasets, (main, own)):
        dataset.metainfo = dict(classes=names and list(names))
    sources = dict(web=dict(dataset=datasets[1], labels=labels))
    with pytest.raises(Exception, match=f"(?s)'web'.*{message}"):
        train(by_iter(sources=sources), dict(loader(), dataset=datasets[0]))
