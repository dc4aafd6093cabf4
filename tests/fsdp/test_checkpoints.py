import itertools
import json
import os
import pickle
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.dist import barrier, get_rank

from mmext_omni import CheckpointError, eval_history
from mmext_omni.cli import export
from mmext_omni.cli import test as test_command
from mmext_omni.compat.checkpoints import stock_loading_is_broken
from tests.support.processes import Ranks, on_ranks
from tests.support.sharded_runs import (
    DDP,
    FSDP,
    assert_same,
    needs_fsdp,
    stored,
    trained,
)
from tests.support.toy_tasks import RUN, both_sets, headed, omni, two_sources
from tests.support.toys import ROOT, Do, at_iter, log_of, train

pytestmark = [needs_fsdp, pytest.mark.slow]
KEEP_ONE = dict(max_keep_ckpts=1, save_best='error', rule='less')


def resume_from(path):
    return dict(resume=True, load_from=path)


def resume_everywhere(background):
    saver = dict(interval=1, background=background)
    whole = trained(FSDP, 'whole', 'weighted', saver)
    barrier()
    for iteration in (2, 3, 5):  # the odd ones are inside a window
        start = resume_from(f'whole/iter_{iteration}.pth')
        runner = trained(FSDP, f'from{iteration}', 'weighted', **start)
        barrier()
        assert_same('whole/iter_8.pth', f'from{iteration}/iter_8.pth')
        assert eval_history(runner) == eval_history(whole)


@pytest.mark.parametrize(('ranks', 'background'), [(2, False), (3, True)])
def test_it_resumes_to_the_same_bits(ranks, background):
    on_ranks(resume_everywhere, background, world_size=ranks)


def global_batch_of_six(wrapper, work_dir, ranks, start=None):
    options = resume_from(f'{start}/iter_4.pth') if start else {}
    trained(wrapper, work_dir, 'sum', batch=6 // ranks, **options)


def test_it_resumes_on_other_ranks_and_between_fsdp_ddp_and_one_process():
    on_ranks(global_batch_of_six, FSDP, 'two', 2)
    on_ranks(global_batch_of_six, FSDP, 'three', 3, 'two', world_size=3)
    on_ranks(global_batch_of_six, DDP, 'ddp', 2, 'two')
    global_batch_of_six(None, 'alone', 1, 'two')
    global_batch_of_six(None, 'plain', 1)
    on_ranks(global_batch_of_six, FSDP, 'from_plain', 2, 'plain')
    for other in ('three', 'ddp', 'alone', 'from_plain'):
        assert_same('two/iter_8.pth', f'{other}/iter_8.pth', atol=2e-6)


def inside_a_window(wrapper, work_dir, ranks, start=None):
    options = resume_from(f'{start}/iter_3.pth') if start else {}
    trained(wrapper, work_dir, 'sum', dict(interval=3), batch=6 // ranks, **options)


def test_a_windows_gradients_go_between_fsdp_and_one_process():
    on_ranks(inside_a_window, FSDP, 'two', 2)
    inside_a_window(None, 'alone', 1, 'two')
    inside_a_window(None, 'plain', 1)
    on_ranks(inside_a_window, FSDP, 'from_plain', 2, 'plain')
    for other in ('alone', 'from_plain'):
        assert_same('two/iter_8.pth', f'{other}/iter_8.pth', atol=2e-6)


def test_a_stored_folder_goes_on_as_it_did():
    """Never write the fixture again."""
    fixture = ROOT / 'tests/fixtures/sharded_1'
    on_ranks(global_batch_of_six, FSDP, 'run', 2, fixture)
    weights = stored('run/iter_8.pth')['state_dict']
    assert weights.pop('own_settings.web') == 1  # a mark, which its release lacked
    torch.testing.assert_close(
        {key: one.tolist() for key, one in weights.items()},
        json.loads((fixture / 'expected.json').read_text()),
        rtol=0,
        atol=1e-5,
    )


def start_from(wrapper, work_dir, path):
    trained(wrapper, work_dir, load_from=path)


def test_load_from_takes_a_plain_checkpoint_of_the_main_task():
    saver = dict(type='CheckpointHook', by_epoch=False)
    loop = dict(by_epoch=False, max_iters=3)
    train(loop, checkpoint=saver, model=headed(norm='none'), seed=5, work_dir='plain')
    for wrapper, name, path in [
        (FSDP, 'ours', 'plain/iter_3.pth'),
        (DDP, 'theirs', 'plain/iter_3.pth'),
        (FSDP, 'fresh', None),
    ]:
        on_ranks(start_from, wrapper, name, path)
    assert_same('ours/iter_8.pth', 'theirs/iter_8.pth', atol=2e-6)
    with pytest.raises(AssertionError, match='not close'):
        assert_same('ours/iter_8.pth', 'fresh/iter_8.pth', atol=0.01)


def last_scores(work_dir, saver=()):
    return eval_history(trained(FSDP, work_dir, saver=saver))[-1]['metrics']


def test_the_commands_take_one_in_one_process(capsys):
    published = dict(published_keys=['meta', 'state_dict'])
    scores, _ = on_ranks(last_scores, 'run', published)
    model = omni(headed(norm='none'), web=headed(3, norm='none'))
    settings = dict(model=model, train_cfg=two_sources(), model_wrapper_cfg=FSDP)
    Config({**RUN, **both_sets(), **settings}).dump('mine.py')
    test_command.main(['mine.py', 'run/iter_8.pth', '--val'])
    assert f'web/error: {scores["web/error"]:.4f}' in capsys.readouterr().out

    export.main(['mine.py', 'run/iter_8.pth', '--out', 'web', '--task', 'web'])
    exported, whole = (
        stored(p)['state_dict'] for p in ('web/model.pth', 'run/iter_8.pth')
    )
    assert exported['head.weight'].equal(whole['tasks.web.head.weight'])
    assert exported['scale'].shape == ()
    (file,) = Path('run').glob('iter_8-*.pth')
    torch.testing.assert_close(stored(file)['state_dict'], whole, rtol=0, atol=0)


def saves(work_dir):
    return sorted(
        p.name
        for p in Path(work_dir).iterdir()
        if 'pth' in p.name or 'checkpoint' in p.name
    )


def improving():
    def report(runner, metrics):
        metrics['error'] = -runner.iter

    return Do('HIGHEST', with_args=True, after_val_epoch=report)


def keep_one(work_dir, background, hooks=(), **saver):
    saver = dict(KEEP_ONE, background=background, **saver)
    trained(FSDP, work_dir, 'weighted', saver, hooks=[improving(), *hooks], resume=True)


def stopped(background):
    notice = at_iter(
        1, lambda runner: runner.rank and os.kill(os.getpid(), signal.SIGTERM)
    )
    keep_one('run', background, [notice], interval=100, save_best=None)


@pytest.mark.parametrize('background', [False, True])
def test_best_and_kept_folders_signals_and_the_clock(background):
    on_ranks(keep_one, 'whole', background)
    assert saves('whole') == ['best_error_iter_8.pth', 'iter_8.pth', 'last_checkpoint']
    assert len(list(Path('whole/iter_8.pth').iterdir())) == 2  # it was written twice
    assert 'optimizer' not in stored('whole/best_error_iter_8.pth')

    assert Ranks(stopped, background).exit_codes() == [75, 75]
    assert stored(Path('run/last_checkpoint').read_text())['meta']['iter'] < 8
    on_ranks(by_the_clock, background)
    assert saves('run') == saves('whole')
    assert_same('run/iter_8.pth', 'whole/iter_8.pth')


def by_the_clock(background):
    saver = dict(interval=100, every_minutes=1e-9, background=background)
    runner = trained(FSDP, 'clock', saver=saver)
    if get_rank() == 0:
        assert re.search('Saving checkpoint at [1-7] ', log_of(runner))
    keep_one('run', background)


def die_at_file_operation(number, victim, work_dir, background):
    operations = itertools.count()

    def audit(event, args):
        is_write = event == 'open' and 'w' in str(args[1])
        changes = is_write or event in ('os.rename', 'os.mkdir', 'shutil.rmtree')
        concerned = changes and (
            'checkpoint.' in str(args[0]) or '.pth' in str(args[0])
        )
        if concerned and get_rank() == victim and next(operations) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    arm = at_iter(7, lambda _: sys.addaudithook(audit), 'before_train_iter')
    keep_one(work_dir, background, [arm])


@pytest.mark.timeout(900)  # some forty runs on two ranks
@pytest.mark.parametrize(
    ('victim', 'background', 'least'), [(0, True, 20), (1, False, 3)]
)
def test_a_kill_at_every_file_operation_leaves_a_whole_one(victim, background, least):
    """Of a new folder, a best one, and one that replaces its namesake."""
    on_ranks(keep_one, 'whole', False)
    for number in itertools.count():
        work_dir = f'killed{number}'
        ranks = Ranks(die_at_file_operation, number, victim, work_dir, background)
        if ranks.exit_codes()[victim] == 0:
            break
        assert stored(Path(work_dir, 'last_checkpoint').read_text())['meta']['iter'] > 3
        for folder in Path(work_dir).glob('*.pth'):
            weights = stored(folder)['state_dict']
            assert weights['head.weight'].shape == (2, 8)
        if number % 5 == 0:
            on_ranks(keep_one, work_dir, False)
            assert_same(f'{work_dir}/iter_8.pth', 'whole/iter_8.pth')
    assert number >= least


class Harm:
    def __reduce__(self):
        return os.mkdir, ('harm',)


def test_loading_is_restricted_and_never_takes_a_part():
    on_ranks(last_scores, 'run')

    def spoilt(name, pattern, spoil):
        spoil(next(Path(shutil.copytree('run/iter_8.pth', name)).glob(pattern)))
        return name

    def cut(path):
        path.write_bytes(path.read_bytes()[:-500])

    for path, message in [
        (
            spoilt('a', '*/.metadata', lambda p: p.write_bytes(pickle.dumps(Harm()))),
            'mkdir, and loading',
        ),
        (spoilt('b', 'rest.pth', lambda p: torch.save({}, p)), 'lists its shards'),
        (spoilt('c', '*/.metadata', Path.unlink), 'with hidden files'),
        (spoilt('d', '*/__1_0.distcp', Path.unlink), 'cannot be read'),
        (spoilt('e', '*/__1_0.distcp', cut), 'cannot be read'),
        ('run/iter_8.pth/rest.pth', 'only a part'),
        ('run', 'no sharded checkpoint'),
    ]:
        with pytest.raises(CheckpointError, match=message):
            stored(path)
    if stock_loading_is_broken():  # otherwise mmengine loads any file unrestricted
        with pytest.raises(CheckpointError, match='mkdir'):
            stored(spoilt('f', 'rest.pth', lambda p: torch.save(Harm(), p)))
    assert not Path('harm').exists()


def test_the_stock_hook_writes_the_same_folders():
    on_ranks(trained_with, 'ours', 'OmniCheckpointHook')
    on_ranks(trained_with, 'stock', 'CheckpointHook')
    assert Path('stock/iter_8.pth/rest.pth').exists()
    assert_same('ours/iter_8.pth', 'stock/iter_8.pth')


def trained_with(work_dir, kind):
    trained(FSDP, work_dir, saver=dict(type=kind))


def lose_a_shard():
    """As when NFS gives a rank the folder that last had the draft's name."""
    drafts = set()

    def audit(event, args):
        if event == 'open' and str(args[0]).endswith('.distcp') and 'r' in args[1]:
            drafts.add(Path(args[0]).parents[1].name)
            if len(drafts) == 2 and '__1_' in str(args[0]):
                os.truncate(args[0], 10)

    sys.addaudithook(audit)
    trained(FSDP, 'run', saver=dict(max_keep_ckpts=1))


def test_each_draft_has_its_own_name_and_is_checked_before_anything_is_deleted():
    with pytest.raises(CheckpointError, match='iter_8.*the shard __1_0.* has 10 of'):
        on_ranks(lose_a_shard)
    assert saves('run') == ['iter_4.pth', 'last_checkpoint']
    assert stored('run/iter_4.pth')['meta']['iter'] == 4
