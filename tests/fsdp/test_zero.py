import pytest
from mmengine.dist import barrier

from tests.support.processes import on_ranks
from tests.support.sharded_runs import DDP, assert_same, trained


def save_and_resume(background):
    def run(work_dir, optimizer, saver=(), **options):
        saver = dict(saver, background=background, save_best='error', rule='less')
        if saver.get('type'):
            del saver['background']
        wrapper = dict(optimizer=dict(optimizer, lr=0.01))
        trained(DDP, work_dir, 'sum', saver, optim_wrapper=wrapper, **options)
        barrier()

    zero = dict(type='ZeroRedundancyOptimizer', optimizer_type='AdamW')
    run('whole', zero)
    run('resumed', zero, resume=True, load_from='whole/iter_4.pth')
    run('plain', dict(type='AdamW'))
    assert_same('whole/iter_8.pth', 'resumed/iter_8.pth')
    assert_same('whole/iter_8.pth', 'plain/iter_8.pth')
    run('stock', zero, dict(type='CheckpointHook'))
    assert_same('whole/iter_8.pth', 'stock/iter_8.pth')


@pytest.mark.slow
@pytest.mark.parametrize(('ranks', 'background'), [(2, False), (3, True)])
def test_it_saves_and_resumes_to_the_same_bits(ranks, background):
    on_ranks(save_and_resume, background, world_size=ranks)
