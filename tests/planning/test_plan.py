"""The plan is read without being changed, and moves only by a commit."""

import copy

from hypothesis import given
from hypothesis import strategies as st

from mmext_omni import MIXES
from mmext_omni.planning.plan import Plan
from mmext_omni.planning.plan_state import PlanState
from mmext_omni.planning.summary import SourceSummary, format_table
from mmext_omni.sources.routes import Routes
from mmext_omni.sources.train_sources import build_sources
from mmext_omni.sources.train_spec import TrainSpec
from tests.support.toys import loader, source

LENGTH = 12
MIX = st.sampled_from(
    [
        dict(type='RatioMix', ratio=[2, 3]),
        dict(type='WeightedMix', order='even', weights=[2, 3], hold=2),
        dict(type='JointMix', combine='sum'),
    ]
)
SAMPLER = st.sampled_from(['DefaultSampler', 'InfiniteSampler', 'OmniSampler'])


def make_plan(mix, sampler):
    entries = dict(main=loader(5, sampler=dict(type=sampler)), web=source(7, 'web'))
    plan = Plan(build_sources(entries, 0, Routes()), MIXES.build(mix))
    plan.bind(LENGTH, 0)
    return plan, PlanState(plan, TrainSpec(mix=mix))


@given(MIX, SAMPLER, st.lists(st.integers(0, LENGTH), max_size=LENGTH))
def test_reading_ahead_changes_neither_what_follows_nor_what_is_saved(
    mix, sampler, horizons
):
    expected = list(make_plan(mix, sampler)[0].read(LENGTH))
    plan, state = make_plan(mix, sampler)
    oldest = plan.read(LENGTH)
    for done, horizon in enumerate(horizons):
        saved = copy.deepcopy(state.state_dict())
        assert list(plan.read(horizon)) == expected[done:horizon]
        assert state.state_dict() == saved
        plan.commit(next(plan.read(LENGTH)), {})
    assert list(oldest) == expected

    resumed, resumed_state = make_plan(mix, sampler)
    resumed_state.load_state_dict(state.state_dict())
    assert list(resumed.read(LENGTH)) == expected[len(horizons) :]


def test_the_table_keeps_names_as_text():
    name = '[bold]:smile: ' + 'long' * 40
    table = format_table([SourceSummary(name, 1200, None, 0.5, 2)]).splitlines()
    assert table[1] == f'{name}  1,200           ?           50.0%    2.00'
    assert table[0].split('  ')[-4:] == [
        ' rows',
        'batch size',
        'share of steps',
        'passes',
    ]
