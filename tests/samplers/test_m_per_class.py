import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import BaseDataset
from torch.utils.data import ConcatDataset, Subset

from mmext_omni import ConfigError, MPerClassSampler
from mmext_omni.samplers.row_classes import find_classes
from tests.support.ranks import on_each_rank


@st.composite
def setups(draw):
    sizes = draw(st.lists(st.integers(1, 9), min_size=1, max_size=9))
    labels = draw(
        st.permutations([c for c, size in enumerate(sizes) for _ in range(size)])
    )
    m = draw(st.integers(1, 4))
    classes_per_batch = draw(st.none() | st.integers(1, len(sizes)))
    settings = dict(
        labels=labels,
        m_per_class=m,
        batch_size=classes_per_batch and classes_per_batch * m,
        shuffle=draw(st.booleans()),
        seed=draw(st.integers(0, 99)),
    )
    samplers = on_each_rank(
        lambda: MPerClassSampler(labels, **settings), draw(st.integers(1, 4))
    )
    return labels, m, settings['batch_size'] or m, samplers


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def passes(samplers, count):
    for epoch in range(count):
        for sampler in samplers:
            sampler.set_epoch(epoch)
            yield list(sampler)


@given(setups())
def test_runs_batches_and_length(setup):
    labels, m, batch_size, samplers = setup
    length = math.ceil(len(labels) / (batch_size * len(samplers))) * batch_size
    assert {len(sampler) for sampler in samplers} == {length}
    for rows in passes(samplers, 4):
        assert len(rows) == length
        for run in chunks(rows, m):
            (label,) = {labels[row] for row in run}
            assert len(set(run)) == min(m, labels.count(label))
        for batch in chunks(rows, batch_size):
            assert len({labels[row] for row in batch}) == batch_size // m


@given(setups())
def test_classes_take_even_turns_and_every_row_comes_up(setup):
    labels, m, _, samplers = setup
    runs_needed = math.ceil(max(Counter(labels).values()) / m) * len(set(labels))
    count = math.ceil(runs_needed * m / (len(samplers[0]) * len(samplers)))
    rows = [row for one in passes(samplers, count) for row in one]
    turns = Counter(labels[row] for row in rows).values()
    assert set(rows) == set(range(len(labels)))
    assert max(turns) - min(turns) <= m


@given(setups(), st.floats(0, 1), st.integers(0, 50))
def test_seeking_equals_skipping(setup, fraction, epoch):
    sampler = setup[-1][-1]
    sampler.set_epoch(epoch)
    start = int(fraction * len(sampler))
    assert list(sampler.iter_from(start)) == list(sampler)[start:]


def test_a_global_batch_has_distinct_classes_if_there_are_enough():
    labels = list(range(7)) * 6
    first, second = on_each_rank(
        lambda: list(MPerClassSampler(labels, 2, 6, labels=labels, seed=0)), 2
    )
    for ours, theirs in zip(chunks(first, 6), chunks(second, 6)):
        assert len({labels[row] for row in ours + theirs}) == 6


def test_each_pass_is_reshuffled():
    labels = list(range(8)) * 4
    first, second = passes([MPerClassSampler(labels, 2, labels=labels, seed=0)], 2)
    assert sorted(first) == sorted(second) == list(range(32))
    assert first != second


class Undecodable:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 3

    def __getitem__(self, row):
        raise AssertionError('decoded an image')


class Annotated(BaseDataset):
    def load_data_list(self):
        return [dict(gt_label=label) for label in (9, 4, 9)]


@pytest.mark.parametrize(
    'dataset',
    [
        Undecodable(get_gt_labels=lambda: np.array([9, 4, 9])),
        Undecodable(labels=['dog', 'cat', 'dog']),
        Undecodable(targets=torch.tensor([[9], [4], [9]])),
        Undecodable(targets=list(torch.tensor([9, 4, 9]))),
        Subset(ConcatDataset([Undecodable(labels=[1, 2, 3])] * 2), [2, 3, 5]),
        Annotated(pipeline=[lambda _: 1 / 0]),
    ],
)
def test_labels_are_found_without_decoding(dataset):
    assert find_classes(dataset).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(m_per_class=0), 'm_per_class must be a whole number'),
        (
            dict(m_per_class=4, batch_size=6),
            'batch_size=6 is not a multiple of m_per_class=4',
        ),
        (dict(m_per_class=2, batch_size=6), 'needs 3 classes, but the dataset has 2'),
        (dict(m_per_class=2, labels=[0, 1]), 'found 2 labels for the 3 rows'),
        (dict(m_per_class=2, labels=[0, [1, 2], 1]), r'label of row 1 is \[1, 2\]'),
    ],
)
def test_impossible_settings_are_refused_with_the_numbers(settings, message):
    with pytest.raises(ConfigError, match=message):
        MPerClassSampler(Undecodable(labels=[0, 1, 0]), seed=0, **settings)
