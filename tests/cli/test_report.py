from pathlib import Path

import pytest
from PIL import Image

from mmext_omni.cli.report import main
from mmext_omni.preview.metrics_file import read_metrics
from mmext_omni.report.panels import arrange, unbroken_parts
from mmext_omni.report.run import Run
from tests.support.processes import ENV, run_tool
from tests.support.toys import by_iter, source, train, validation

LOGGER = dict(logger=dict(type='LoggerHook', interval=2))


def trained(work_dir, names):
    sources = {name: source(4, 'web') for name in names}
    sets = {name: dict(dataloader=source(3, 'web')) for name in names}
    loop = by_iter(6, val_interval=3, sources=sources)
    options = validation(val_cfg=dict(type='OmniValLoop', sources=sets))
    train(loop, work_dir=work_dir, default_hooks=LOGGER, **options)


@pytest.mark.slow
def test_with_no_display_it_saves_a_png_and_prints_the_scores():
    trained('run', ['web'])
    done = run_tool('report.py', 'run/', env=dict(ENV, DISPLAY='', WAYLAND_DISPLAY=''))
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in Path().iterdir()) == ['run', 'run_report.png']
    assert 'run: logged to iteration 6' in done.stdout and 'web/error' in done.stdout


def test_flags_and_several_runs_with_names_that_stay_text(capsys):
    trained('a/run', ['$x^$', '_web'])
    trained('b/run', ['_web'])
    capsys.readouterr()
    flags = ['--not-show', '--style', 'ticks', '--log-y', '--title', '$1$']
    flags += ['--export', 'out.csv', '--metrics', 'error']
    main(['a/run', 'b/run', *flags, '-s', 'out.png', '--window-size', '12*6'])
    assert Image.open('out.png').size == (1800, 900)
    out = capsys.readouterr().out
    assert 'b/run: logged' in out and '$x^$/error' in out and 'count' not in out
    assert 'loss/$x^$' in Path('out_1_a_run.csv').read_text()
    assert 'loss/$x^$' not in Path('out_2_b_run.csv').read_text()


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['elsewhere'], 'elsewhere is no folder'),
        (['--metrics', 'eror'], "unknown score 'eror'. Did you mean 'error'?"),
        (['--export', 'out.xls'], "the suffix of --export cannot be '.xls'"),
        (['-s', 'no/out.png'], "--save-path cannot write to 'no/out.png'"),
    ],
)
def test_mistakes(flags, message, capsys):
    trained('run', [])
    with pytest.raises(SystemExit, match='2'):
        main(['run', *flags, '--not-show'])
    assert message in capsys.readouterr().err


def run_with(sources, scores):
    curve = {1: 1.0, 2: 2.0}
    by_source = dict.fromkeys(sources, curve)
    scores = dict.fromkeys(scores, curve)
    return Run('run', by_source, by_source, scores, dict(lr=curve), {}, [], [])


@pytest.mark.parametrize(('runs', 'most'), [(1, 7), (3, 4)])
def test_with_twenty_sources_each_is_drawn_and_no_panel_is_crowded(runs, most):
    names = [f'source {number}' for number in range(20)]
    panels, left_out = arrange(
        [run_with(names, [f'{n}/acc' for n in names])] * runs, False
    )
    for title in ('loss', 'acc', 'share of samples'):
        assert [n for p in panels if p.title == title for n in p.names] == names
    assert max(len(p.names) for p in panels if p.kind != 'stack') == most
    assert left_out == 0


def test_a_score_for_each_of_a_thousand_classes_draws_a_few():
    run = run_with(['main'], [f'coco/{number}_precision' for number in range(1203)])
    panels, left_out = arrange([run], every_score=True)
    assert (sum(one.kind == 'score' for one in panels), left_out) == (36, 1167)


def test_the_preview_reads_the_export_as_the_history():
    trained('run', ['web'])
    main(['run', '--not-show', '--export', 'run.csv'])
    history = read_metrics('run/eval_history.jsonl', ['web/error'])
    assert [
        (x['iter'], x['metrics']) for x in read_metrics('run.csv', ['web/error'])
    ] == [(x['iter'], {'web/error': x['metrics']['web/error']}) for x in history]


def test_a_metrics_variants_are_drawn_on_request():
    metrics = ['coco/bbox_mAP', 'coco/bbox_mAP_50']
    run = run_with(['main'], [*metrics, *(f'web/{key}' for key in metrics), 'seg/mIoU'])
    panels, left_out = arrange([run], every_score=False)
    scores = [(p.title, p.names) for p in panels if p.kind == 'score']
    assert scores == [('coco/bbox_mAP', ['main', 'web']), ('seg/mIoU', ['seg/mIoU'])]
    assert left_out == 2 and arrange([run], every_score=True)[1] == 0


def test_no_line_joins_the_losses_before_and_after_a_long_rest():
    marks = [*range(1, 30, 2), 60, 99, 100]
    curves = dict(main=dict.fromkeys(range(1, 101), 1), web=dict.fromkeys(marks, 2))
    parts = unbroken_parts('loss', curves, 'web')
    assert [part[0].tolist() for part in parts] == [marks[:-3], [60], [99, 100]]
    assert len(unbroken_parts('score', curves, 'web')) == 1


def test_shares_are_drawn_over_stretches_in_which_every_source_has_its_turn():
    turns = {f'{n}': {i: (i + n) // 20 for i in range(1, 401)} for n in range(20)}
    run = Run('run', turns, turns, {}, {}, {}, [], [])
    (stack,) = (panel for panel in arrange([run], False)[0] if panel.kind == 'stack')
    assert {share for one in stack.curves[0].values() for share in one.values()} == {
        0.05
    }
