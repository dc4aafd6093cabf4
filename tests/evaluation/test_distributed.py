import json
from pathlib import Path

import pytest
from mmengine.dataset import default_collate
from mmengine.dist import get_rank
from torch.utils.data import DataLoader

from mmext_omni import OmniEvalHook, build_dataloader, eval_history
from mmext_omni.cli import test as test_command
from mmext_omni.cli import train as train_command
from tests.support.configs import config_with
from tests.support.datasets import Buckets, RowsByBatch, SelfScoring
from tests.support.processes import on_ranks, run_tool
from tests.support.toys import by_epoch, loader, train, validation, weights

pytestmark = pytest.mark.slow
CONFIG = """
model = dict(norm=True)
train_dataloader = dict(batch_size=4, dataset=dict(size=24))
train_cfg = dict(sources=dict(web=dict(dataset=dict(size=8))))
_web = dict(dataset=dict(type='Rows', size=7, origin='web', noisy=False))
val_cfg = dict(type='OmniValLoop', sources=dict(web=dict(dataloader=_web)))
test_cfg = dict(val_cfg, type='OmniTestLoop')
test_dataloader, test_evaluator = _base_.val_dataloader, _base_.val_evaluator
custom_hooks = [*{ema}, dict(type='OmniEvalHook', name='hook', dataloader=_web)]
"""


def records(path):
    return {
        k: v
        for line in Path(path).read_text().splitlines()
        for k, v in json.loads(line)['metrics'].items()
    }


@pytest.mark.parametrize(
    'ema', [[], [dict(type='EMAHook', momentum=0.2, update_buffers=True)]]
)
def test_two_ranks_with_batchnorm_equal_the_test_command(ema):
    config = config_with(CONFIG.format(ema=ema))
    on_ranks(train_command.main, [config, '--launcher', 'pytorch', '--work-dir', 'run'])
    args = [config, 'run/epoch_2.pth', '--work-dir', 'test']
    if ema:
        assert run_tool('test.py', *args).returncode == 0
    else:
        test_command.main([*args, '--val'])
    during, after = (
        records('run/eval_history.jsonl'),
        records(*Path('test').glob('*/*.jsonl')),
    )
    assert (during['count'], during['web/count']) == (5, 7)
    for key in ('error', 'web/error', 'mean/error'):
        assert during[key] == pytest.approx(after[f'test/{key}'], rel=1e-6)
    assert during['hook/error'] == during['web/error']


def train_with_batchnorm(val_options):
    val = (
        {}
        if val_options is None
        else validation(val_cfg=dict(type='OmniValLoop', **val_options))
    )
    runner = train(
        by_epoch(2), loader(16, batch_size=4), model=dict(type='Net', norm=True), **val
    )
    return weights(runner), eval_history(runner)


def test_broadcasting_matters_and_each_rank_gets_its_statistics_back():
    plain = on_ranks(train_with_batchnorm, None)
    shared = on_ranks(train_with_batchnorm, {})
    own = on_ranks(train_with_batchnorm, dict(broadcast_bn_buffer=False))
    assert [state for state, _ in shared] == [state for state, _ in plain]
    assert shared[0][1] == shared[1][1] != own[0][1]


class OwnLoader(DataLoader):
    pass


def loaders():
    def plain(size, **options):
        return dict(loader(shuffle=False, **options), dataset=SelfScoring(size))

    def part(sizes):
        data = SelfScoring(sizes[get_rank()], shift=sum(sizes[: get_rank()]))
        return build_dataloader(data, 2, presharded=True, collate_fn=default_collate)

    return dict(
        one=plain(1),
        two=plain(2),
        seven=plain(7),
        shuffled=dict(plain(7, drop_last=True), sampler=dict(type='DefaultSampler')),
        buckets=plain(7, batch_sampler=dict(type=Buckets, drop_last=False)),
        unaware=DataLoader(SelfScoring(7), 2, collate_fn=default_collate),
        even_parts=part([2, 2, 2]),
        uneven_parts=part([1, 0, 5]),
    )


SIZES = dict(
    one=1,
    two=2,
    seven=7,
    shuffled=7,
    buckets=7,
    unaware=7,
    even_parts=6,
    uneven_parts=6,
)


def count_everything(collect_device):
    SelfScoring.evaluate = lambda self, results: dict(rows=[r['row'] for r in results])
    hooks = [
        OmniEvalHook(
            data,
            evaluator,
            f'{name}/{kind}',
            collect_device=collect_device,
            compute_loss=True,
        )
        for kind, evaluator in dict(metric=dict(type=RowsByBatch), own=None).items()
        for name, data in loaders().items()
    ]
    strided = build_dataloader(data := SelfScoring(7), 2, shuffle=False).sampler
    opaque = OwnLoader(data, 2, sampler=strided, collate_fn=default_collate)
    runner = train(by_epoch(1), hooks=[*hooks, OmniEvalHook(opaque, name='opaque')])
    return {
        k: v for record in eval_history(runner) for k, v in record['metrics'].items()
    }


@pytest.mark.parametrize('collect_device', ['cpu', 'gpu'])
def test_every_sample_counts_exactly_once_on_three_ranks(collect_device):
    first, *others = on_ranks(count_everything, collect_device, world_size=3)
    assert others == [first] * 2
    assert first['opaque/rows'] == list(range(7))
    for name, size in SIZES.items():
        assert (
            first[f'{name}/metric/rows']
            == first[f'{name}/own/rows']
            == list(range(size))
        )
