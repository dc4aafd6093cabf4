from mmext_omni import MIXES
from mmext_omni.mixing import RunShape, SourceShape


def bound(cfg, rows=(40, 80), max_iters=100, **run):
    """A mix over sources named a, b, ..., in batches of 4."""
    sources = [
        SourceShape(chr(97 + i), n, n and -(-n // 4)) for i, n in enumerate(rows)
    ]
    mix = MIXES.build(cfg)
    mix.bind(RunShape(sources, max_iters, **run))
    return mix


def letters(mix, start=0, stop=None):
    stop = mix.run.max_iters if stop is None else stop
    return ''.join(name for names in mix.replay(start, stop) for name in names)


def weighted(**settings):
    return dict(type='WeightedMix', **settings)
