import json
from pathlib import Path

import pytest

from mmext_omni import ConfigError
from mmext_omni.preview.metrics_file import read_metrics

CLEAN = 'epoch,loss,top1\n1,0.75,10.5\n2,0.5,20\n3,0.0625,30\n'
GERMAN = CLEAN.replace(',', ';').replace('.', ',')
SAVED = dict(
    clean=CLEAN.encode(),
    bom_crlf=CLEAN.replace('\n', '\r\n').encode('utf-8-sig'),
    semicolons_and_decimal_commas=GERMAN.encode(),
    blank_rows=GERMAN.replace('\n', '\n;;\n\n').encode(),
    excel_unicode=CLEAN.replace(',', '\t').encode('utf-16'),
    titled=f'sep=;\nLäufe;2026\n\n{GERMAN}'.encode('cp1252'),
    quoted_decimal_commas=b'epoch, Loss \n1,"0,75"\n2,"0,5"\n3,"6,25E-2",,\n',
    newest_first=b'epoch,loss\n3,0.0625\n2,0.5\n1,0.75\n',
    sparse=b'step,loss,lr\n1,,0.1\n2,0.75\n3,,0.1\n4,0.5\n5,0.0625\n',
    tensorboard=b'Wall time,Step,Value\n9.5,1,0.75\n9.6,2,0.5\n9.7,3,0.0625\n',
    wandb=b'Step,run 1 - val/loss\n1,0.75\n2,0.5\n3,0.0625\n',
    one_column=b'loss\n0,75\n0,5\n0,0625\n',
    no_header=b'0,75\n0,5\n0,0625',
    quoted_no_header=b'"0,75"\n"0,5"\n"0,0625"\n',
    trailing_empty_column=b'loss\n0.75,\n0.5,\n0.0625,\n',
    leading_empty_column=b';0,75\n;0,5\n;0,0625\n',
    leading_tab=b'\tloss\n\t0.75\n\t0.5\n\t0.0625\n',
    bar_in_a_name=b'epoch,a|b,loss\n1,7,0.75\n2,7,0.5\n3,7,0.0625\n',
    no_break_space='epoch;loss\n1;0,75\xa0%\n2;0,5\xa0%\n3;0,0625'.encode('cp1252'),
    spaces=b'epoch   loss\n1   0.75\n2   0.5\n3   0.0625\n',
)


def read(data):
    Path('metrics.csv').write_bytes(data)
    rows = read_metrics('metrics.csv', ['loss'])
    return [row['loss'] if isinstance(row, dict) else row for row in rows]


@pytest.mark.parametrize('form', SAVED)
def test_every_form_reads_as_the_clean_one(form):
    assert read(SAVED[form]) == [0.75, 0.5, 0.0625]


@pytest.mark.parametrize(
    ('data', 'message'),
    [
        (b'', 'holds no numbers'),
        (b'epoch,loss\n1,0.5\n2,oops\n', "line 3 has 'oops'"),
        (b'epoch,loss\n1,0.5\nmean,0.5\n', "line 3 has 'mean'"),
        (b'epoch,loss\n-,%\n1,0.5\n', "line 2 has '-'"),
        (b'epoch,loss\n1,0,5\n', 'line 2 has 3 cells under 2 names'),
        (b'epoch,a,b\n1,2,3\n', r"run monitors \['loss'\]"),
        (b'epoch,loss\n1,0.5\n2,0.4\n2,0.3\n', 'lines 3 and 4 are of the same step'),
        (b'epoch,loss\n1,0.5\n2,0.4\n,0.9\n', 'line 4 has no step, or is a total'),
        (b'run,loss\na,0.5\nTotal:,0.5\n', 'line 3 has no step, or is a total'),
        (b'epoch,top1\n1,70\n2,80\n', r"run monitors \['loss'\]"),
        (b'1,5\n2,4\n', 'may be two columns or one number'),
        (b'loss\n1,234\n0.5\n', 'another decimal mark'),
        (
            b'loss\n1,234\n987\n',
            "line 2, '1,234', may have a decimal comma or a thousands",
        ),
        (b'epoch,loss\n1,"1,234"\n', "line 2, '1,234', may have"),
        (b'{"iter": 1, "lr": 1, "loss": 2, "step": 1}', 'holds no validation'),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(data, message):
    with pytest.raises(ConfigError, match=f'metrics.csv: .*{message}'):
        read(data)


def test_another_cell_of_the_column_settles_a_comma():
    assert read(b'epoch;loss\n1;1,234\n2;0,987\n') == [1.234, 0.987]
    assert read(b'step;loss\n2,000;1,5\n1,000;1.234,5\n') == [1234.5, 1.5]


def test_a_resumed_runs_smoothed_log_is_refused():
    Path('config.py').write_text('resume = True')
    with pytest.raises(ConfigError, match="resumed run, and averages 'loss'.*history"):
        read(b'{"loss": 2, "data_time": 0, "step": 3}')


def test_equal_results_are_equal_again_and_a_key_may_begin_with_val():
    results = [0.9, 0.7, 0.7, 0.71, 0.7]
    lines = [
        {'val/loss': sum(results[:n]) / n, 'data_time': 0, 'step': n}
        for n in range(1, 6)
    ]
    Path('scalars.json').write_text('\n'.join(map(json.dumps, lines)))
    rows = read_metrics('scalars.json', ['val/loss'])
    assert [row['val/loss'] for row in rows] == results
