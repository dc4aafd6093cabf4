"""Hugging Face's datasets, WebDataset and torchdata, on local files."""

import json
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
from mmengine.dataset import default_collate
from mmengine.dist import get_dist_info
from torch.utils.data import DataLoader

from mmext_omni import ConfigError
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toys import by_iter, log_of, rows, sample, train

datasets = pytest.importorskip('datasets')
pytest.importorskip('datasets.distributed')
webdataset = pytest.importorskip('webdataset')
stateful = pytest.importorskip('torchdata.stateful_dataloader')
pytestmark = pytest.mark.slow
ROWS = range(20)


@pytest.fixture(autouse=True)
def shards():
    for shard in range(4):
        own = ROWS[5 * shard : 5 * shard + 5]
        lines = (json.dumps(dict(row=row)) for row in own)
        Path(f'{shard}.jsonl').write_text('\n'.join(lines))
        with webdataset.TarWriter(f'{shard}.tar') as archive:
            for row in own:
                archive.write({'__key__': str(row), 'cls': row})


def hugging_face(split=True, buffer=0, noisy=True):
    def read(files):
        for file in files:
            yield from map(json.loads, Path(file).read_text().splitlines())

    files = dict(files=[f'{shard}.jsonl' for shard in range(4)])
    stream = datasets.IterableDataset.from_generator(read, gen_kwargs=files)
    if buffer:
        stream = stream.shuffle(seed=0, buffer_size=buffer)
    if split:
        stream = datasets.distributed.split_dataset_by_node(stream, *get_dist_info())
    return stream.map(
        lambda one: sample('web', one['row'], noisy), remove_columns='row'
    )


def tars(split=True):
    stream = webdataset.WebDataset(
        '{0..3}.tar',
        shardshuffle=False,
        nodesplitter=webdataset.split_by_node if split else None,
    )
    return stream.decode().map(lambda one: sample('web', one['cls'], not split))


def seekable(make, workers):
    options = dict(num_workers=workers, collate_fn=default_collate)
    return stateful.StatefulDataLoader(make(), 3, **options)


def in_a_dict(make, **options):
    return dict(dataset=dict(type=lambda: make(**options)), batch_size=3)


SOURCES = {
    'datasets': lambda: in_a_dict(hugging_face),
    'datasets in workers': lambda: partial(
        seekable, partial(hugging_face, noisy=False), 2
    ),
    'webdataset': lambda: partial(seekable, tars, 0),
    'webdataset in workers': lambda: partial(seekable, tars, 1),
}


def resume(name):
    cfg = by_iter(9, sources=dict(web=SOURCES[name]()))
    whole = assert_resumes_exactly(cfg, saver=dict(interval=2))
    assert 'same rows' not in log_of(whole)
    return rows(whole, 'web')


@pytest.mark.parametrize('name', SOURCES)
@pytest.mark.parametrize('ranks', [1, 2])
def test_it_resumes_exactly_and_a_pass_has_each_row_once(name, ranks):
    drawn = on_ranks(resume, name, world_size=ranks)
    assert sorted(row for own in drawn for row in own[: 20 // ranks]) == list(ROWS)


def train_on_unsplit(make):
    train(by_iter(4, sources=dict(web=in_a_dict(make, split=False))))


@pytest.mark.parametrize('make', [hugging_face, tars])
def test_ranks_that_read_the_same_rows_are_refused_though_augmented_apart(make):
    with pytest.raises(ConfigError, match="read the same rows of source 'web'"):
        on_ranks(train_on_unsplit, make)


def test_a_shuffled_dataset_has_an_order_for_each_pass_and_its_loss_is_told():
    cfg = by_iter(14, sources=dict(web=in_a_dict(hugging_face, buffer=4)))
    saver = dict(type='CheckpointHook', by_epoch=False, interval=9)
    drawn = rows(train(cfg, checkpoint=saver, work_dir='run'), 'web')
    assert sorted(drawn[:20]) == sorted(drawn[20:]) and drawn[:20] != drawn[20:]
    resumed = train(cfg, resume=True, load_from='run/iter_9.pth')
    assert 'may lose the rows of its shuffle buffer' in log_of(resumed)
    assert not set(rows(resumed, 'web')[:3]) & set(drawn[20:26])


def seeded_tars(**options):
    stream = webdataset.WebDataset('{0..3}.tar', seed=1, **options)
    return stream.decode().map(lambda one: sample('web', one['cls'], False))


@pytest.mark.parametrize('is_deterministic', [False, True])
@pytest.mark.parametrize('form', ['dict', 'persistent', 'ready'])
def test_a_seeded_webdataset_has_an_order_for_each_pass(form, is_deterministic):
    make = partial(seeded_tars, shardshuffle=4, detshuffle=is_deterministic)
    options = dict(batch_size=5, num_workers=1, persistent_workers=form == 'persistent')
    web = dict(options, dataset=dict(type=lambda: make()))
    if form == 'ready':
        web = lambda: DataLoader(make(), **options)  # noqa: E731
    drawn = np.reshape(rows(train(by_iter(12, sources=dict(web=web))), 'web'), (3, 20))
    assert drawn[0].tolist() == [one['rows'] for one in make()]
    assert len(np.unique(drawn, axis=0)) == 3 and (np.sort(drawn) == ROWS).all()


def shuffled(shards='{0..3}.tar', **how):
    stream = webdataset.WebDataset(shards, shardshuffle=False).shuffle(20, **how)
    return stream.decode().map(lambda one: sample('web', one['cls'], False))


SHUFFLES = {
    'a generator': lambda: shuffled(rng=Random(1)),
    'a mix': lambda: webdataset.RoundRobin(
        [shuffled(shards, seed=1) for shards in ('{0..1}.tar', '{2..3}.tar')]
    ),
}


@pytest.mark.parametrize('make', SHUFFLES.values(), ids=SHUFFLES)
def test_so_has_one_that_is_seeded_in_another_way(make):
    web = dict(dataset=dict(type=make), batch_size=5, num_workers=1)
    drawn = np.reshape(rows(train(by_iter(12, sources=dict(web=web))), 'web'), (3, 20))
    assert drawn[0].tolist() == [one['rows'] for one in make()]
    assert len(np.unique(drawn, axis=0)) == 3 and (np.sort(drawn) == ROWS).all()
