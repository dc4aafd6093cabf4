"""omni-check starts a run as training does, and lists every mistake."""

import re
from pathlib import Path

import pytest
from mmengine.config import Config

from mmext_omni.check import overview
from tests.support.checking import Checked
from tests.support.toy_tasks import RUN, both_sets, headed, omni, two_sources
from tests.support.toys import by_epoch, by_iter, loader, source, validation


def config(**options):
    settings = dict(RUN, model=headed(), train_cfg=two_sources(), **both_sets())
    return Config({**settings, 'work_dir': 'run', **options})


def test_a_sound_run_has_its_mix_and_leaves_only_the_page(capsys):
    mix = dict(type='RatioMix', ratio=[1, 3])
    checked = Checked(config(train_cfg=two_sources(20, mix=mix)), '-n', 2)
    assert (checked.status, checked.problems, checked.warnings) == (0, [], [])
    table = checked.table('source', 'rows')
    assert table['web'][:4] == ['8', '2', '75.0%', '30.00']
    assert float(table['web'][4]) >= 0 and 'data:image/png' in checked.html
    assert len(checked.figures("source 'web'")) == 8
    assert sorted(path.name for path in Path().iterdir()) == ['checked.py', 'page.html']
    assert '0 problem(s), 0 warning(s)' in capsys.readouterr().out
    assert not re.search(r'(src|href)="(?!data:|#)', checked.html)


@pytest.mark.parametrize(
    'options',
    [
        dict(train_cfg=dict(by_epoch=True, max_epochs=1), **validation()),
        dict(optim_wrapper=dict(RUN['optim_wrapper'], type='AmpOptimWrapper')),
        dict(model=omni()),
        dict(train_cfg=two_sources(mix=dict(type='AutoMix'))),
        dict(train_cfg=two_sources(mix=dict(type='JointMix'), source_key='origin')),
        dict(
            model=dict(type='ManyBatchNet'),
            train_cfg=two_sources(mix=dict(type='JointMix', combine='tuple')),
        ),
        dict(
            train_cfg=by_iter(sources=dict(s=dict(dataset=dict(type='Stream', size=8))))
        ),
        dict(custom_hooks=[dict(type='OmniEvalHook', name='more', like='web')]),
    ],
    ids=['stock', 'amp', 'tasks', 'auto', 'concat', 'tuple', 'stream', 'hook'],
)
def test_what_training_accepts_is_accepted(options):
    checked = Checked(config(**options))
    assert (checked.status, checked.problems) == (0, [])


def test_all_mistakes_are_listed():
    sources = dict(
        typo=source(8, 'typo', bach_size=2),
        lost=dict(like='nowhere.py'),
        good=source(8, 'good'),
        empty=source(0, 'empty'),
    )
    sets = dict(a=dict(dataloader=dict(dataset=dict(type='NoSuchSet'))))
    checked = Checked(
        config(
            train_cfg=by_epoch(sources=sources, mix=dict(type='NoSuchMix')),
            val_cfg=dict(type='OmniValLoop', sources=sets),
            param_scheduler=[dict(type='NoSuchLR')],
            custom_hooks=[dict(type='NoSuchHook')],
            load_from='gone.pth',
        )
    )
    words = (
        'bach_size nowhere.py empty NoSuchMix NoSuchSet NoSuchLR NoSuchHook gone.pth'
    )
    found = [sum(word in one for one in checked.problems) for word in words.split()]
    assert checked.status == 1 and found == [1] * 8 and len(checked.problems) == 8


def test_a_model_that_does_not_build_hides_no_source():
    cfg = config(model=dict(type='NoSuchModel'), train_dataloader=loader(0))
    first, second = Checked(cfg).problems
    assert 'NoSuchModel' in first and "source 'main': its dataset is empty" in second


def test_a_refusal_just_before_the_first_step_and_a_file_that_does_not_load():
    (problem,) = Checked(config(**both_sets(score={'wbe/error': 1}))).problems
    assert "score watches 'wbe/error'" in problem
    Path('broken.py').write_text('model = dict(')
    assert 'SyntaxError' in Checked('broken.py').problems[0]


def test_a_step_that_fails_is_a_problem_of_its_source():
    cfg = config(model=headed(factors=dict(web='text')))
    (problem,) = Checked(cfg).problems
    assert problem.startswith("source 'web': TypeError")


def test_a_far_larger_gradient_gets_the_loss_weight_that_evens_it():
    def run(**web):
        sources = dict(web=dict(like='main', **web))
        return Checked(
            config(
                model=headed(factors=dict(web=1000), norm='none'),
                train_dataloader=loader(2, noisy=False),
                train_cfg=by_iter(sources=sources),
            )
        )

    (warning,) = run().warnings
    assert '1,000 times larger' in warning and 'loss_weight=0.001 would' in warning
    evened = run(loss_weight=0.001)
    assert not evened.warnings and evened.table('source', 'loss')['web'][-1] == '1'


@pytest.mark.parametrize(('budget', 'status'), [(1, 1), (2, 0)])
def test_full_lists_every_broken_row(budget, status):
    web = source(40, 'web', broken=(31, 37), max_bad_samples=budget, shuffle=False)
    cfg = config(train_cfg=by_iter(sources=dict(web=web)))
    assert Checked(cfg).status == 0
    checked = Checked(cfg, '--full')
    assert checked.table('row', 'file') == {
        row: ['', f'OSError: cannot decode {row}.jpg'] for row in ('31', '37')
    }
    assert checked.status == status


def test_names_stay_text():
    name = '<script>alert("x")</script> & $a_$'
    checked = Checked(config(train_cfg=by_iter(sources={name: source(8, 'web')})))
    assert name in checked.table('source', 'rows') and '<script' not in checked.html


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['--work-dir', 'run'], 'Add --iter N'),
        (['--iter', '0'], '--iter must be a whole number of at least 1'),
        (['--iter', '3', '--full'], 'do not go with --iter'),
        (['--iter', '3'], 'run is no folder'),
    ],
)
def test_wrong_flags(flags, message, capsys):
    with pytest.raises(SystemExit, match='2'):
        Checked(config(), *flags)
    assert message in capsys.readouterr().err


def test_each_gradient_that_is_far_off_or_not_finite_is_pointed_out():
    factors = dict(big=700, tiny=1e-6, broken=float('nan'))
    cfg = config(
        model=headed(factors=factors, norm='none'),
        train_dataloader=loader(2, noisy=False),
        train_cfg=by_iter(sources={name: dict(like='main') for name in factors}),
    )
    Path('checked.py').write_text('nan = float("nan")\n' + cfg.pretty_text)
    broken, big, tiny = Checked('checked.py').warnings
    assert "source 'broken', the loss is nan and the gradient's size is nan" in broken
    assert (
        "'big' on the shared weights is 700 times larger than that of source 'main'"
        in big
    )
    assert "'tiny' on the shared weights is 1,000,000 times smaller" in tiny


def test_a_misspelt_optimizer_and_a_byte_order_mark_are_named():
    cfg = config(optim_wrapper=dict(optimizer=dict(type='SGDD', lr=1)))
    (problem,) = Checked(cfg).problems
    assert problem.endswith("registered as 'SGDD'. Did you mean 'SGD'?")
    Path('marked.py').write_text(config().pretty_text, 'utf-8-sig')
    assert 'without a BOM' in Checked('marked.py').problems[0]


def test_a_broken_row_is_one_problem_under_full():
    web = source(4, 'web', broken=(0,), shuffle=False)
    (problem,) = Checked(
        config(train_cfg=by_iter(sources=dict(web=web))), '--full'
    ).problems
    assert "source 'web' has 1 broken sample" in problem


def test_many_sources_share_the_time_for_steps(monkeypatch):
    monkeypatch.setattr(overview, '_SECONDS_FOR_STEPS', 0)
    cfg = config(train_cfg=by_iter(sources={name: source(4, name) for name in 'abc'}))
    checked = Checked(cfg)
    assert list(checked.table('source', 'loss')) == ['main', 'a']
    assert any("not tried on source 'b', source 'c'" in note for note in checked.notes)
    assert len(Checked(cfg, '--full').table('source', 'loss')) == 4
