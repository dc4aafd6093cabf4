"""What a save never does, under either checkpoint hook."""

from pathlib import Path

import pytest
import torch
from mmengine.dist import master_only
from mmengine.fileio import LocalBackend, register_backend
from mmengine.hooks import CheckpointHook
from mmengine.runner import CheckpointLoader

from tests.support.processes import on_ranks
from tests.support.toys import CpuAmp, Do, Net, at_iter, by_iter, net, train, validation

KINDS = ['CheckpointHook', 'OmniCheckpointHook']


def saved(folder):
    return sorted(path.name for path in Path(folder).glob('*.pth'))


def run(kind='CheckpointHook', hooks=(), iterations=8, saver=(), **options):
    saver = dict(saver, type=kind, by_epoch=False, interval=2, max_keep_ckpts=1)
    cfg = by_iter(iterations, val_interval=1)
    return train(cfg, None, hooks, saver, work_dir='run', **options)


def spoil(name, value=float('nan')):
    return at_iter(4, lambda runner: net(runner).state_dict()[name].fill_(value))


@pytest.mark.parametrize('kind', KINDS)
@pytest.mark.parametrize(
    ('name', 'value'), [('trunk.0.weight', 'nan'), ('trunk.1.running_var', 'inf')]
)
def test_weights_that_are_not_finite_stop_the_run_and_replace_nothing(
    kind, name, value
):
    with pytest.raises(FloatingPointError, match=f'iteration 6: {name} holds NaN'):
        run(kind, [spoil(name, float(value))], model=Net(norm=True))
    assert saved('run') == ['iter_4.pth']
    last = CheckpointLoader.load_checkpoint(Path('run/last_checkpoint').read_text())
    assert all(tensor.isfinite().all() for tensor in last['state_dict'].values())


def test_nor_do_they_become_the_best_file():
    better = Do(
        with_args=True, after_val_epoch=lambda r, metrics: metrics.update(count=r.iter)
    )
    hooks, best = [better, spoil('heads.main.bias', float('inf'))], dict(rule='greater')
    with pytest.raises(FloatingPointError):
        run(hooks=hooks, saver=dict(best, save_best='count'), **validation())
    assert saved('run') == ['best_count_iter_4.pth', 'iter_4.pth']


def diverge_without_saving():
    with pytest.raises(FloatingPointError, match='by iteration 100'):
        train(by_iter(10**6), hooks=[spoil('trunk.0.bias')])


@pytest.mark.slow
def test_a_run_that_does_not_save_stops_too_on_every_rank():
    on_ranks(diverge_without_saving)


def test_a_mask_of_infinities_is_no_divergence():
    model = Net()
    model.register_buffer('mask', torch.tensor(float('-inf')))
    model.floor = torch.nn.Parameter(torch.tensor(float('-inf')))
    assert run(model=model).iter == 8


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='needs torch 2.3')
def test_nor_is_a_step_that_a_grad_scaler_skips():
    model = Net()
    model.trunk[0].weight.register_hook(lambda grad: grad * float('inf'))
    wrapper = CpuAmp(optimizer=torch.optim.SGD(model.parameters(), 0.1))
    run(model=model, optim_wrapper=wrapper)
    assert wrapper.loss_scaler.get_scale() == 2**16 / 2**8
    assert saved('run') == ['iter_8.pth']


class Announcing(CheckpointHook):
    @master_only
    def _save_checkpoint(self, runner):
        super()._save_checkpoint(runner)
        Path(f'announced_{runner.iter + 1}').touch()


def announce():
    with pytest.raises(FloatingPointError):
        hook = Announcing(interval=2, by_epoch=False, max_keep_ckpts=1)
        train(by_iter(8), None, [spoil('trunk.0.bias')], hook, work_dir='run')


def test_a_subclass_keeps_its_methods_and_is_as_safe():
    announce()
    assert sorted(map(str, Path().glob('announced*'))) == ['announced_2', 'announced_4']
    assert saved('run') == ['iter_4.pth']


def save_on_rank_zero():
    train(by_iter(4), checkpoint=Announcing(interval=4, by_epoch=False), work_dir='run')


@pytest.mark.slow
def test_and_may_save_on_rank_zero_alone():
    on_ranks(save_on_rank_zero)
    assert saved('run') == ['iter_4.pth']


@register_backend('mapping', force=True)
class MappingBackend(LocalBackend):
    """Sends local paths elsewhere, as Petrel's `path_mapping` does."""

    def __init__(self, path_mapping):
        ((here, there),) = path_mapping.items()
        self.map = lambda path: str(path).replace(here, there)

    def put(self, obj, filepath):
        super().put(obj, self.map(filepath))

    def isfile(self, filepath):
        return super().isfile(self.map(filepath))

    def remove(self, filepath):
        Path(self.map(filepath)).unlink()


@pytest.mark.parametrize(
    ('kind', 'more'),
    [(KINDS[0], {}), (KINDS[1], {}), (KINDS[1], dict(background=True))],
)
def test_a_backend_that_maps_paths_gets_the_files(kind, more):
    backend = dict(backend='mapping', path_mapping={'/run/': '/bucket/'})
    run(kind, saver=dict(more, backend_args=backend))
    assert (saved('run'), saved('bucket')) == ([], ['iter_8.pth'])
    assert CheckpointLoader.load_checkpoint('bucket/iter_8.pth')['meta']['iter'] == 8
