"""A switch of main's pipeline reaches the sources that had the same."""

import pytest
from mmengine.dataset import Compose
from mmengine.registry import DATASETS, TRANSFORMS

from tests.support.toys import Do, Rows, by_epoch, loader, log_of, seen, train


@TRANSFORMS.register_module()
class Tag:
    def __init__(self, tag):
        self.tag = tag

    def __call__(self, sample):
        return dict(sample, origins=sample['origins'] + self.tag)


@DATASETS.register_module()
class Piped(Rows):
    def __init__(self, pipeline):
        super().__init__(4, '')
        self.pipeline = Compose(pipeline)

    def __getitem__(self, row):
        return self.pipeline(super().__getitem__(row))


def piped(tags):
    return dict(type='Piped', pipeline=[dict(type='Tag', tag=tag) for tag in tags])


def replace(dataset):
    dataset.pipeline = Compose([Tag('a')])


def shorten(dataset):
    dataset.pipeline.transforms.pop()


@pytest.mark.parametrize('workers', [0, 1])
@pytest.mark.parametrize('change', [replace, shorten])
def test_who_follows(change, workers):
    def switch(runner):
        if runner.epoch == 1:
            change(runner.train_dataloader.dataset)
            runner.train_loop.restart_workers()

    main = loader(num_workers=workers, persistent_workers=bool(workers))
    sources = dict(
        copy=dict(like='main'),
        written=dict(dataset=piped('ab')),
        other=dict(like='main', dataset=piped('ac')),
    )
    hooks = [Do(before_train_epoch=switch)]
    runner = train(by_epoch(sources=sources), dict(main, dataset=piped('ab')), hooks)
    tags = {name: [s.origins[0] for s in seen(runner, name)] for name in sources}
    switched = ['ab', 'ab', 'a', 'a']
    assert tags == dict(copy=switched, written=switched, other=['ac'] * 4)
    assert log_of(runner).count("follow: 'copy', 'written'. With another recipe") == 1
    table = ' '.join(log_of(runner).split())
    assert "written Piped main's no names other Piped own no names" in table
