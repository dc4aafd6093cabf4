"""A label keeps its name through every map."""

import csv
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from mmengine.structures import BaseDataElement, InstanceData, PixelData

from mmext_omni import ConfigError
from mmext_omni.labels.choosing import SourceNames, choose_classes, read_choices
from mmext_omni.labels.entry import DatasetEntry
from mmext_omni.labels.model import TaskModel
from mmext_omni.labels.naming import LabelNames
from mmext_omni.labels.run import RunClasses
from mmext_omni.labels.training import LoadPolicy, TrainingSetup
from mmext_omni.toolboxes.common.rows import renumber_rows
from mmext_omni.toolboxes.common.samples import SampleRenumbering

NAMES = st.lists(st.sampled_from('abcdefg'), min_size=1, unique=True)


def named(names, **renames):
    return SourceNames(LabelNames.of(dict(classes=tuple(names))), renames)


def classes_of(names):
    return choose_classes(None, [named(names)], 255)


@given(st.lists(NAMES, min_size=1))
def test_a_union_is_mains_classes_and_then_each_new_name(lists):
    union = choose_classes('union', list(map(named, lists)), 255)
    assert union.names == tuple(dict.fromkeys(name for one in lists for name in one))


def test_a_union_refuses_names_that_differ_only_by_case():
    with pytest.raises(ConfigError, match="labels={'rbc': 'RBC'}"):
        choose_classes('union', [named(['RBC']), named(['rbc'])], 255)
    assert choose_classes('union', [named('x'), named('aA')], 255).names == tuple('xaA')


@given(NAMES, NAMES, st.data())
def test_every_label_keeps_its_name(main, own, data):
    targets = {name: data.draw(st.sampled_from([None, *main])) for name in own}
    assume(any(targets.values()))
    labels = data.draw(st.lists(st.integers(0, len(own) - 1)))
    names = [targets[own[label]] for label in labels]
    kept = [(place, name) for place, name in enumerate(names) if name]
    renumbering = classes_of(main).renumbering(named(own).naming, targets)

    instances = [dict(bbox_label=label, place=n) for n, label in enumerate(labels)]
    (row,) = renumber_rows([dict(instances=instances)], renumbering, False)
    assert [(one['place'], main[one['bbox_label']]) for one in row['instances']] == kept
    rows = [dict(gt_label=label, place=n) for n, label in enumerate(labels)]
    rows = renumber_rows(rows, renumbering, False)
    assert [(one['place'], main[one['gt_label']]) for one in rows] == kept

    tensor = torch.tensor(labels, dtype=torch.long)
    original = BaseDataElement(
        gt_instances=InstanceData(labels=tensor, places=torch.arange(len(labels))),
        gt_sem_seg=PixelData(data=torch.cat([tensor, torch.tensor([255])])[None]),
    )
    sample = SampleRenumbering(renumbering, 'gt_')(original)
    found, pixels = sample.gt_instances, sample.gt_sem_seg.data.flatten().tolist()
    assert list(zip(found.places.tolist(), (main[n] for n in found.labels))) == kept
    assert [None if label == 255 else main[label] for label in pixels] == [*names, None]
    assert original.gt_instances.labels.tolist() == labels


def test_every_field_that_holds_a_label_is_mapped():
    renumbering = classes_of('ab').renumbering(named('bca').naming, dict(c=None))
    sample = BaseDataElement(
        gt_label=torch.tensor([1.0, 1.0, 0.0]),
        gt_score=torch.tensor([0.5, 0.3, 0.2]),
        gt_label_difficult=[1, 2],
        ignored_instances=InstanceData(labels=torch.tensor([2, 1])),
        metainfo=dict(
            num_classes=3,
            segments_info=[dict(category=0), dict(category=1)],
            image_level_labels=torch.tensor([1, 0]).numpy(),
            confidences=torch.tensor([0.0, 1.0]).numpy(),
        ),
    )
    new = SampleRenumbering(renumbering, 'gt_', is_strict=True)(sample)
    assert (new.gt_label.tolist(), new.gt_label_difficult) == ([0, 1], [0])
    assert new.gt_score.tolist() == pytest.approx([0.2, 0.5])
    assert (new.ignored_instances.labels.tolist(), new.num_classes) == ([0], 2)
    assert new.segments_info == [dict(category=1)]
    assert (new.image_level_labels.tolist(), new.confidences.tolist()) == ([1], [1])


@pytest.mark.parametrize(
    ('renames', 'names'),
    [(dict(a='x'), 'xbc'), (dict(a='b', b='a'), 'bac'), (dict(a='b', c=None), 'abc')],
)
def test_mains_labels_leave_each_class_in_its_place(renames, names):
    assert choose_classes(None, [named('abc', **renames)], 255).names == tuple(names)


def test_equal_names_go_by_place_in_mains_own_order_only():
    classes = choose_classes('union', [named('aab'), named('bc')], 255)
    assert classes.renumbering(named('aab').naming, {}).table == (0, 1, 2)
    with pytest.raises(ConfigError, match="several classes named 'a'"):
        classes.renumbering(named('ba').naming, {})


@pytest.mark.parametrize(
    ('classes', 'message'),
    [
        ('all', "classes is 'all'. Give 'union'"),
        ([], r'classes is \[\]'),
        (['a', 3], r"classes is \['a', 3\]"),
        (['a', 'b', 'a '], "lists 'a' twice"),
        (dict(sgg='union'), "unknown task 'sgg'. Did you mean 'seg'"),
        (dict(main='union', twin=['a']), "'main', 'twin', which share a head"),
    ],
)
def test_classes_that_make_no_sense_are_refused(classes, message):
    with pytest.raises(ConfigError, match=message):
        read_choices(classes, dict(main=['main', 'twin'], seg=['seg']))


def test_a_list_is_the_main_tasks_and_a_union_is_every_tasks():
    groups = dict(main=['main'], seg=['seg'])
    assert read_choices(['a'], groups) == dict(main=('a',), seg=None)
    assert read_choices('union', groups) == dict(main='union', seg='union')


def test_the_table_of_many_classes_and_sources_is_short_and_its_file_is_whole(tmp_path):
    names = ['=1+1', '[red]', *(f'class {n}' for n in range(1201))]

    def source(name, own, **keys):
        dataset = SimpleNamespace(metainfo=dict(classes=own))
        return DatasetEntry(name, name, 'main', dataset, **keys)

    labels = {'old': 'class 1000', **{f'junk {n}': None for n in range(500)}}
    sources = [source('main', names, is_main=True, is_main_of_task=True)]
    sources += [source(f'web{n}', list(labels), labels=labels) for n in range(20)]
    training = TrainingSetup(dict(main=TaskModel({})), sources=sources)
    classes = RunClasses(training, LoadPolicy(needed=[one.name for one in sources]))
    classes.check_sources()
    text = classes.table().as_text()
    assert len(text.splitlines()) == 24 and '[red]' in text
    assert all(
        part in text for part in ('old', 'of all 1,203', 'and 497 more', 'and 13 more')
    )

    classes.table().write(tmp_path / 'classes.csv')
    rows = list(csv.DictReader((tmp_path / 'classes.csv').open()))
    assert len(rows) == 1203 + 500
    assert (rows[0]['class'], rows[1002]['web19'], rows[-1]['web0']) == (
        "'=1+1",
        'old',
        'junk 499',
    )
