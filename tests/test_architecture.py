"""Holds the code to what docs/architecture.md says of it."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mmext_omni.extension import RunnerHook
from tests.support.configs import CONFIG
from tests.support.processes import ENV
from tests.support.toys import ROOT, Do, by_iter, log_of, source, train, validation

PACKAGE = ROOT / 'mmext_omni'
PAGE = (ROOT / 'docs/architecture.md').read_text()
PLUGINS = dict(
    automix='AutoMix',
    fsdp='OmniFSDP',
    tasks='OmniModel|OmniPredictor',
    partial_labels='register_partial_labels',
)
TOOLS = ('check', 'cli', 'demo', 'export', 'predict', 'preview', 'report')
TRAIN_AND_RESUME = """
import sys, torch, mmext_omni
from mmext_omni.cli import test, train, vis_lr

config = sys.argv[1]
train.main([config, '--work-dir=whole'])
train.main([config, '--work-dir=resumed', '--resume=whole/epoch_1.pth'])
test.main([config, 'resumed/epoch_2.pth', '--val', '--work-dir=scored'])
vis_lr.main([config, '--not-show'])
whole, resumed = (
    torch.load(f'{name}/epoch_2.pth', weights_only=False)['state_dict']
    for name in ('whole', 'resumed')
)
print(mmext_omni.__file__, all(whole[key].equal(resumed[key]) for key in whole))
"""


def modules(folder=PACKAGE):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob('*.py')}


@pytest.mark.slow
@pytest.mark.parametrize(('folder', 'name'), PLUGINS.items())
def test_a_run_needs_no_plugin_that_it_does_not_use(folder, name):
    shutil.copytree(PACKAGE, 'mmext_omni', ignore=shutil.ignore_patterns(folder))
    init = Path('mmext_omni/__init__.py')
    lines = init.read_text().splitlines(keepends=True)
    init.write_text(''.join(line for line in lines if not re.search(name, line)))

    command = [sys.executable, '-c', TRAIN_AND_RESUME, CONFIG]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 'Epoch(test)' in done.stdout
    assert done.stdout.splitlines()[-1] == f'{init.resolve()} True'


def test_nothing_below_the_plugins_names_one():
    names = re.compile('|'.join(PLUGINS.values()))
    above = (*PLUGINS, *TOOLS, '__init__.py')
    core = {
        path: text for path, text in modules().items() if path.parts[0] not in above
    }
    assert [str(path) for path, text in core.items() if names.search(text)] == []


def test_the_page_lists_every_folder():
    folders = {path.parts[0] for path in modules() if len(path.parts) > 1}
    assert {name for name in folders if f'`{name}/`' not in PAGE} == set()


def test_the_page_names_only_files_that_exist():
    named = set(re.findall(r'`((?:\w+/)+\w+\.py)`', PAGE))
    is_there = lambda name: (PACKAGE / name).exists() or (ROOT / name).exists()  # noqa: E731
    assert named and {name for name in named if not is_there(name)} == set()


def test_the_page_lists_every_file_that_patches():
    patches = re.compile(r'\b(overriding|intercepting|register_scheme)\(|\.__class__ =')
    patching = {str(path) for path, text in modules().items() if patches.search(text)}
    listed = PAGE.partition('## Patches')[2].partition('\n## ')[0]
    assert {name for name in patching if f'`{name}`' not in listed} == set()


def test_no_test_module_imports_another():
    imported = {
        node.module
        for text in modules(ROOT / 'tests').values()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom)
    }
    assert {name for name in imported if '.test_' in name} == set()


def test_the_added_hooks_are_few_and_logged():
    cfg = by_iter(2, sources=dict(web=source(4, 'web')))
    runner = train(cfg, **validation(val_cfg=dict(type='OmniValLoop')))
    ours = [h for h in runner.hooks if type(h).__module__.startswith('mmext_omni')]
    names = [type(hook).__name__ for hook in ours]
    assert names == [
        'WorkDirHook',
        'ResumeHook',
        'TrainHistoryHook',
        'ClassesHook',
        'EvalHistoryHook',
        'ConfigHook',
    ]
    assert all(isinstance(hook, RunnerHook) for hook in ours)
    (line,) = re.findall('Hooks added by mmext_omni: (.*)', log_of(runner))
    assert re.findall(r'\w+Hook', line) == names
    assert all(f'`{name}`' in PAGE for name in names)


def test_a_run_leaves_no_patch_behind():
    def attributes(runner):
        owners = runner, runner.optim_wrapper, *runner.hooks
        methods = [k for one in owners for k, v in vars(one).items() if callable(v)]
        return subprocess.Popen.__init__, sorted(methods), list(runner.logger.filters)

    seen = []
    look = Do('HIGHEST', before_run=lambda runner: seen.append(attributes(runner)))
    cfg = by_iter(2, sources=dict(web=source(4, 'web', loss_weight=2)))
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=1)
    runner = train(cfg, hooks=[look], checkpoint=saver)
    assert [attributes(runner)] == seen
    assert subprocess.Popen.__init__.__code__.co_filename == subprocess.__file__
