import pytest

from mmext_omni import ConfigError, SampleError
from tests.support.toys import (
    by_epoch,
    by_iter,
    loader,
    make_runner,
    seen,
    source,
    train,
)

WEB = dict(web=source(6, 'web'))


def refusal(train_cfg, main=None):
    runner = make_runner(train_cfg, main)
    with pytest.raises(ConfigError) as caught:
        runner.train()
    assert seen(runner) == []
    return str(caught.value)


@pytest.mark.parametrize(
    ('web', 'message'),
    [
        (source(0, 'web'), 'its dataset is empty'),
        (
            source(3, 'web', batch_size=4, drop_last=True),
            'its 3 rows fill no batch of 4',
        ),
        (
            source(4, 'web', batchsize=4),
            "unknown key 'batchsize'. Did you mean 'batch_size'",
        ),
        (source(4, 'web', batch_size=0), 'batch_size must be a whole number'),
        (source(4, 'web', sampler=dict(type='Nope')), 'Nope is not in the'),
        (dict(dataset=dict(type='Rows', sise=3)), "unexpected keyword argument 'sise'"),
        (dict(batch_size=2), 'it has no dataset'),
        (dict(dataset=dict(size=3)), "has no type, only 'size'. Add like='main'"),
        ('web.txt', "it is 'web.txt'"),
    ],
)
def test_a_bad_source_is_named(web, message):
    text = refusal(by_epoch(sources=dict(web=web)))
    assert text.startswith("source 'web': ")
    assert message in text


def test_an_empty_main_is_named():
    assert "source 'coco': its dataset is empty" in refusal(
        by_iter(main_name='coco'), loader(0)
    )


@pytest.mark.parametrize(
    ('kind', 'key'), [('RatioMix', 'ratio'), ('WeightedMix', 'weights')]
)
@pytest.mark.parametrize(
    ('amounts', 'message'),
    [
        (
            dict(main=1),
            "no value for source 'web'. Give one for each of: 'main', 'web'",
        ),
        (dict(main=1, wbe=1), "'wbe'. Did you mean 'web'? Choose from: 'main', 'web'"),
        (dict(main=1, web=1, more=1), "unknown source 'more'"),
        (
            [1, 1, 1],
            "needs 2 values: a dict by name, or a list in the order 'main', 'web'",
        ),
        ([1, -1], "is -1 for source 'web'"),
        ([1, float('nan')], "is nan for source 'web'"),
        ([1, '2'], "is '2' for source 'web'"),
        ([0, 0], "is 0 for all of 'main', 'web'"),
    ],
)
def test_bad_amounts(kind, key, amounts, message):
    text = refusal(by_iter(sources=WEB, mix={'type': kind, key: amounts}))
    assert text.startswith(f'{kind}: {key}')
    assert message in text


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(mix=dict(type='RatoMix')), "Did you mean 'RatioMix'"),
        (dict(mix='RatioMix'), 'mix must be a dict with a type'),
        (dict(sources=dict(main=source(4, 'x'))), "'main' cannot be a name"),
        (dict(sources={1: source(4, 'x')}), '1 cannot be a name'),
        (dict(sources='web'), 'sources must be a dict by name or a list'),
        (dict(epoch_length=0), 'epoch_length must be a whole number'),
        (dict(val_interval=0), 'val_interval must be a whole number'),
        (dict(sorces=WEB), "unknown key 'sorces'. Did you mean 'sources'"),
    ],
)
def test_bad_loop_settings(settings, message):
    assert message in refusal(by_epoch(**settings))


@pytest.mark.parametrize('workers', [0, 2])
def test_a_failing_sample_names_its_source_and_index(workers):
    cfg = by_epoch(sources=dict(web=source(6, 'web', broken=[4])))
    with pytest.raises(
        SampleError, match="source 'web', index 4: OSError: cannot decode"
    ):
        train(cfg, loader(num_workers=workers))
