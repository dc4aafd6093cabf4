"""Runs every snippet of the manual, and checks that it names everything."""

import inspect
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from mmengine.registry import DATASETS, METRICS
from mmengine.structures import BaseDataElement

import mmext_omni
from mmext_omni import toolboxes
from mmext_omni.cli import check, export, predict, report, train, vis_lr
from mmext_omni.cli import test as test_command
from mmext_omni.sources.train_spec import TrainSpec
from mmext_omni.toolboxes import Toolbox
from tests.support.configs import CONFIG
from tests.support.toy_tasks import headed
from tests.support.toys import ROOT, MeanError, Rows, sample

PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/**/*.md'))]
#: The guides need real toolboxes, and have a test among theirs.
ON_TOYS = [page for page in PAGES if page.parent.name != 'guides']
MANUAL = '\n'.join(page.read_text() for page in PAGES)
FIRST_PAGE = ROOT / 'docs/guides/add-a-dataset.md'
COMMANDS = dict(
    train=train, test=test_command, export=export, predict=predict, report=report
)
COMMANDS.update({'vis-lr': vis_lr, 'check': check})
READERS_CONFIG = f"""
_base_ = {CONFIG!r}
train_pipeline = []
train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=3)
train_dataloader = dict(dataset=dict(_delete_=True, type='CustomDataset', data_root=''))
val_dataloader = train_dataloader
val_evaluator = dict(type='Accuracy')
test_cfg, test_evaluator = dict(), val_evaluator
test_dataloader = dict(_base_.train_dataloader)
"""


@DATASETS.register_module(force=True)
class CustomDataset(Rows):
    """Stands for the reader's image folder."""

    def __init__(self, data_root, pipeline=(), ann_file=''):
        super().__init__(8, data_root)
        self.labels = [0, 1] * 4
        names = ['tree', 'automobile'] if 'street' in data_root else ['car', 'person']
        self.metainfo = dict(classes=names)

    def __getitem__(self, row):
        label = BaseDataElement(gt_label=torch.tensor([self.labels[row]]))
        return dict(super().__getitem__(row), data_samples=label)


@METRICS.register_module(force=True)
class Accuracy(MeanError):
    def compute_metrics(self, results):
        return {'accuracy/top1': -super().compute_metrics(results)['error']}


def snippets(page, language='python'):
    return re.findall(rf'```{language}\n(.*?)```', page.read_text(), re.DOTALL)


def commands(page):
    lines = '\n'.join(snippets(page, 'sh')).splitlines()
    return [shlex.split(one, comments=True) for one in lines if one.startswith('omni-')]


def write_readers_files():
    Path('cars.py').write_text(READERS_CONFIG)
    Path('seg.py').write_text(
        READERS_CONFIG + f'model = {dict(headed(), _delete_=True)}'
    )
    Path('multi.py').write_text(snippets(FIRST_PAGE)[0])


@pytest.mark.parametrize(
    'page', [*filter(snippets, ON_TOYS)], ids=lambda page: page.name
)
def test_snippets_run(page, capsys):
    write_readers_files()
    given = dict(any_loader=[], read_row=lambda row: sample('table', row, noisy=False))
    for number, snippet in enumerate(snippets(page)):
        if re.search(r'^(from|import) ', snippet, re.MULTILINE):
            exec(snippet, dict(given, __name__='snippet'))
            continue
        base = '' if '_base_ =' in snippet else "_base_ = 'multi.py'\n"
        Path(f'snippet{number}.py').write_text(base + snippet)
        short = ['train_cfg.max_epochs=2', 'train_cfg.val_interval=1']
        train.main([f'snippet{number}.py', '--cfg-options', *short])
        trained = re.search('(loss|agreement)/(web|signs)', capsys.readouterr().out)
        assert trained


@pytest.mark.parametrize(
    'page', [*filter(commands, ON_TOYS)], ids=lambda page: page.name
)
def test_commands_run(page, capsys, monkeypatch):
    for name in ('DISPLAY', 'WAYLAND_DISPLAY'):
        monkeypatch.delenv(name, raising=False)
    write_readers_files()
    for command, *words in commands(page):
        COMMANDS[command.removeprefix('omni-')].main(words)
        assert capsys.readouterr().out


def arguments_of(value):
    functions = [vars(c).get('__init__') for c in getattr(value, '__mro__', ())]
    for function in [value, *functions]:
        home = function.__module__ if inspect.isfunction(function) else ''
        if 'mmext_omni' in home and '.module_view' not in home:
            parameters = inspect.signature(function).parameters.values()
            yield from (p.name for p in parameters if 'VAR' not in p.kind.name)


@pytest.mark.parametrize('kind', [TrainSpec, Toolbox])
def test_a_table_of_settings_has_each_in_its_docstring(kind):
    described = re.findall(
        r'^ +(\w+):', kind.__doc__.partition('Args:')[2], re.MULTILINE
    )
    assert set(described) == {field.name for field in fields(kind)}


@pytest.mark.parametrize(
    'name', sorted({*mmext_omni.__all__} - {'MIXES', '__version__'})
)
def test_a_public_name_has_its_arguments_in_its_docstring(name):
    value = getattr(mmext_omni, name)
    text = value.__doc__
    for other in re.findall(r'arguments of ``(Omni\w+)``', text):
        text += getattr(mmext_omni, other).__doc__
    described = re.findall(r'\w+(?=[:,])', text.partition('Args:')[2])
    assert set(arguments_of(value)) - set(described) <= {'self'}


def test_every_name_argument_and_flag_is_documented():
    words = {*mmext_omni.__all__, *toolboxes.__all__, *TrainSpec.key_names()}
    words.remove('__version__')
    for name in mmext_omni.__all__:
        words.update(arguments_of(getattr(mmext_omni, name)))
    for command in COMMANDS.values():
        words |= {
            flag for a in command.make_parser()._actions for flag in a.option_strings
        }
    prose = re.sub(r'```.*?```', '', MANUAL, flags=re.DOTALL)
    code = set(re.findall(r'[\w-]+', ' '.join(re.findall(r'`([^`]+)`', prose))))
    assert words - code == {'-h', '--help'}


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r'\]\((?!http)([^)#]*)#?([^)]*)\)', page.read_text()
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', path.read_text(), re.MULTILINE)
            words = [re.sub(r'[^\w -]', '', heading.lower()) for heading in headings]
            assert anchor in [heading.replace(' ', '-') for heading in words]
