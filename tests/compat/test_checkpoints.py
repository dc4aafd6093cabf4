import functools
import http.server
import threading
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.model import initialize
from mmengine.runner import CheckpointLoader, checkpoint

from mmext_omni import CheckpointError
from mmext_omni.compat.checkpoints import stock_loading_is_broken
from tests.support.toys import Net, by_epoch, net, train, weights

restricted = pytest.mark.skipif(
    not stock_loading_is_broken(), reason='mmengine loads unaided here'
)
load = CheckpointLoader.load_checkpoint
ONE_CYCLE = dict(type='OneCycleLR', eta_max=0.1, by_epoch=False)


@pytest.fixture(params=['path', 'url'])
def locate(request, tmp_path, monkeypatch):
    """Names a file of the test's folder, directly or on a loopback server."""
    if request.param == 'path':
        yield str
        return
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=tmp_path
    )
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda name: f'http://127.0.0.1:{server.server_port}/{name}'
        server.shutdown()


def test_resume_load_from_pretrained_and_published(locate):
    stock = dict(by_epoch=True, max_epochs=2)
    saver = dict(
        type='CheckpointHook', interval=1, published_keys=['meta', 'state_dict']
    )
    whole = train(stock, checkpoint=saver, work_dir='run', param_scheduler=ONE_CYCLE)
    (published,) = Path('run').glob('epoch_2-*.pth')

    resumed = train(
        stock,
        resume=True,
        load_from=locate('run/epoch_1.pth'),
        param_scheduler=ONE_CYCLE,
    )
    assert len(net(resumed).seen) == 5
    assert weights(train(by_epoch(0), load_from=locate(published))) == weights(whole)
    model = Net()
    initialize(model, dict(type='Pretrained', checkpoint=locate('run/epoch_2.pth')))
    torch.testing.assert_close(model.state_dict(), net(whole).state_dict())


def test_files_written_with_numpy_1(locate):
    meta = ConfigDict(
        palette=np.eye(2, dtype=np.uint8), best=np.float32(0.5), names=np.array(['a'])
    )
    torch.save(dict(meta=meta, log=HistoryBuffer([1.5], [1])), 'new.pth')
    with zipfile.ZipFile('new.pth') as new, zipfile.ZipFile('old.pth', 'w') as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b'numpy._core', b'numpy.core'))
    assert b'numpy.core.multiarray' in Path('old.pth').read_bytes()
    loaded = load(locate('old.pth'))
    assert (loaded['meta'].best, loaded['meta'].palette[1, 1]) == (0.5, 1)
    assert loaded['log'].mean() == 1.5


@restricted
def test_any_other_class_is_refused_until_it_is_allowed(locate):
    torch.save(dict(share=Fraction(1, 3)), 'odd.pth')
    advice = r'names fractions.Fraction.*add_safe_globals\(\[fractions.Fraction\]\)'
    with pytest.raises(CheckpointError, match=advice):
        load(locate('odd.pth'))
    with torch.serialization.safe_globals([Fraction]):
        assert load(locate('odd.pth')) == dict(share=Fraction(1, 3))


@restricted
def test_getattr_reaches_only_the_known_methods():
    torch.save(HistoryBuffer.update, 'method.pth')
    with pytest.raises(
        CheckpointError, match=r"names getattr\(HistoryBuffer, 'update'\)"
    ):
        load('method.pth')


@restricted
def test_loading_leaves_the_allowed_set_as_it_was():
    torch.save(np.zeros(2), 'array.pth')
    with torch.serialization.safe_globals([np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        load('array.pth')
        assert set(torch.serialization.get_safe_globals()) == before


@restricted
@pytest.mark.parametrize('kept', [0, 1, 30, 700, -1])
def test_a_truncated_file_gets_a_clear_error(kept):
    torch.save(Net().state_dict(), 'whole.pth')
    Path('cut.pth').write_bytes(Path('whole.pth').read_bytes()[:kept])
    with pytest.raises(CheckpointError, match='cut.pth cannot be read.*cut short'):
        load('cut.pth')


def test_a_full_gpu_is_not_taken_for_a_damaged_file():
    def to_full_gpu(storage, location):
        raise torch.cuda.OutOfMemoryError

    torch.save(Net().state_dict(), 'whole.pth')
    with pytest.raises(torch.cuda.OutOfMemoryError):
        load('whole.pth', to_full_gpu)


@restricted
def test_an_empty_last_checkpoint_gets_a_clear_error():
    Path('last_checkpoint').touch()
    with pytest.raises(CheckpointError, match='last_checkpoint'):
        train(by_epoch(), work_dir='.', resume=True)


def test_loading_that_works_is_left_alone():
    # The two outer ones only watch for stock loops, and turn folders aside.
    load_file = CheckpointLoader._get_checkpoint_loader('a.pth').__wrapped__.__wrapped__
    untouched = load_file is checkpoint.load_from_local
    torch.save(HistoryBuffer([1.5], [1]), 'log.pth')
    try:
        works = checkpoint.load_from_local('log.pth', 'cpu').mean() == 1.5
    except Exception:
        works = False
    assert untouched is bool(works)
