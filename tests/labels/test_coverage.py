"""Coarse labels and backgrounds get numbers of the model that mean just one thing."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from mmext_omni import ConfigError
from mmext_omni.labels.choosing import UNION, SourceNames, choose_classes
from mmext_omni.labels.class_list import ClassList
from mmext_omni.labels.coverage import cover
from mmext_omni.labels.entry import DatasetEntry
from mmext_omni.labels.naming import LabelNames

MODEL = tuple('abcdef')
MEANING = st.lists(st.sampled_from(MODEL), min_size=1, max_size=3, unique=True)


def named(*names):
    return LabelNames.of(dict(classes=names), 'pixels')


def covered(names, **keys):
    entry = DatasetEntry('web', 'web', 'main', None, **keys)
    return cover(named(*names), entry, ClassList(MODEL, named(*MODEL)))


@given(st.lists(MEANING, min_size=1, max_size=3), st.booleans())
def test_each_label_stands_for_what_it_means(meanings, has_background):
    labels = {f'own {n}': tuple(meaning) for n, meaning in enumerate(meanings)}
    unknown = set(MODEL).difference(*meanings)
    assume(unknown)
    try:
        renumbering, coverage = covered(
            [*labels, *['Background'] * has_background], labels=labels
        )
    except ConfigError as error:
        assert 'that it also labels by other names' in str(error)
        assert len({name for meaning in meanings for name in meaning}) < sum(
            map(len, meanings)
        )
        return
    expected = [*map(set, meanings), *[unknown] * has_background]
    stands_for = [coverage.coarse.get(label, {label}) for label in renumbering.table]
    assert [{MODEL[n] for n in one} for one in stands_for] == expected
    assert {MODEL[n] for n in coverage.unknown} == unknown


def test_a_background_that_the_model_has_keeps_its_number():
    renumbering, coverage = covered('cb', background='c', absent=['a', 'f'])
    assert renumbering.table == (2, 1)
    assert coverage.coarse == {2: {2, 3, 4}}


def union(*sources):
    return ''.join(choose_classes(UNION, sources, 255).names)


def test_a_union_has_a_background_only_if_no_other_class_can_be_in_it():
    main = SourceNames(named(*'ab'), {})
    assert union(main, SourceNames(named(*'_c'), {}, background=('_',))) == 'abc'
    assert union(main, SourceNames(named(*'_abc'), {}, background=('_',))) == 'ab_c'
    web = SourceNames(named(*'_c'), {}, background=('_',), absent='all')
    assert union(main, web) == 'ab_c'


@pytest.mark.parametrize(
    ('main', 'web', 'expected'),
    [(dict(a=('x', 'y')), {}, 'xbyc'), ({}, dict(c=('b', 'x', 'y')), 'abxy')],
)
def test_a_union_has_the_classes_of_a_coarse_label(main, web, expected):
    sources = SourceNames(named(*'ab'), main), SourceNames(named('c'), web)
    assert union(*sources) == expected


def test_a_background_by_number_is_refused():
    with pytest.raises(ConfigError, match="background is 0. Give one class's name"):
        covered('ab', background=0)


def test_a_set_whose_only_class_is_dropped_is_refused():
    with pytest.raises(ConfigError, match='scored in only one class'):
        covered(['background', 'lane'], labels=dict(lane=None), is_set=True)


@pytest.mark.parametrize('absent', ['all', ['b']])
def test_a_sets_background_of_another_name_excludes_what_is_absent(absent):
    model = 'background', 'a', 'b'
    keys = dict(background='other', absent=absent, is_set=True)
    entry = DatasetEntry('web', 'web', 'main', None, **keys)
    renumbering, coverage = cover(
        named('other', 'a'), entry, ClassList(model, named(*model))
    )
    assert renumbering.table == (0, 1) and not coverage.coarse
