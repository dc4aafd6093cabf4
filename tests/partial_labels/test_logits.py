"""The two changes of logits, against their definitions."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmext_omni.partial_labels.batch import BatchGaps, Gaps

COUNT, VOID = 5, 255
CLASSES = st.frozensets(st.integers(0, COUNT - 2))
GAPS = st.builds(
    lambda unknown, members: Gaps(unknown, {min(members): members} if members else {}),
    CLASSES,
    CLASSES,
)
BATCHES = st.lists(GAPS, min_size=1, max_size=4)
CAR_OR_TRUCK = Gaps(coarse={0: frozenset({0, 1})})


def draw(images, seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    logits = 5 * torch.randn(images, COUNT, *shape, generator=generator)
    return logits, torch.randint(COUNT, (images, *shape), generator=generator)


@given(BATCHES, st.integers(0, 100), st.booleans())
def test_a_label_gets_the_sum_of_its_classes(by_image, seed, with_background):
    logits, labels = draw(len(by_image), seed, 6)
    seen = BatchGaps(by_image).pool(logits, labels, with_background=with_background)
    for image, gaps in enumerate(by_image):
        meanings = dict(gaps.coarse)
        if with_background:
            meanings[COUNT - 1] = gaps.unknown | {COUNT - 1}
        for place, label in enumerate(labels[image].tolist()):
            members = sorted(meanings.get(label, [label]))
            expected = logits[image, :, place].softmax(0)[members].sum()
            actual = seen[image, :, place].softmax(0)[label]
            assert torch.isclose(actual, expected, rtol=1e-4)


@given(BATCHES, st.integers(0, 100), st.booleans())
def test_the_gradient_is_that_of_the_pooled_logits(by_image, seed, with_background):
    logits, labels = draw(len(by_image), seed)
    pool = partial(BatchGaps(by_image).pool, with_background=with_background)
    logits = logits.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda one: pool(one, labels), logits)


def test_a_loss_with_no_gradient_at_a_probability_of_0():
    logits, batch = torch.zeros(1, 3, requires_grad=True), BatchGaps([CAR_OR_TRUCK])
    batch.pool(logits, torch.tensor([0])).sigmoid().sqrt().sum().backward()
    assert logits.grad.tolist()[0] == pytest.approx([0.06804, 0.06804, 0.17678], 1e-3)


def test_a_far_lower_logit_costs_no_precision():
    logits = torch.tensor([[-40, 0.3, 0]], dtype=torch.bfloat16)
    assert (
        BatchGaps([CAR_OR_TRUCK]).pool(logits, torch.tensor([0]))[0, 0] == logits[0, 1]
    )


@given(BATCHES, st.integers(0, 100))
def test_void_is_left_as_it_is(by_image, seed):
    logits, labels = draw(len(by_image), seed, 2, 3)
    assert BatchGaps(by_image).pool(logits, labels.fill_(VOID)).equal(logits)


@given(BATCHES, st.integers(0, 100), st.sampled_from([torch.float16, torch.float32]))
def test_unknown_classes_are_hidden_only_where_asked(by_image, seed, dtype):
    logits, labels = draw(7, seed)
    images, where = labels % len(by_image), labels > 1
    seen = BatchGaps(by_image).hide_unknown(logits.to(dtype), where, images)
    for row, image in enumerate(images.tolist()):
        hidden = by_image[image].unknown if where[row] else frozenset()
        assert {
            n for n in range(COUNT) if seen[row, n] != logits.to(dtype)[row, n]
        } == hidden
        assert all(seen[row, n].float().sigmoid() == 0 for n in hidden)
