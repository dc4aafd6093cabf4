"""Runs in a work dir, and the checkpoints that they leave."""

from pathlib import Path

from mmengine.runner import CheckpointLoader

from tests.support.toys import Do, by_epoch, train, validation

KEEP_ONE = dict(
    type='OmniCheckpointHook',
    interval=1,
    max_keep_ckpts=1,
    save_best='error',
    rule='less',
)


def files(folder):
    return sorted(
        path.name
        for path in Path(folder).iterdir()
        if path.is_file() and path.suffix not in ('.py', '.jsonl')
    )


def latest(folder):
    return CheckpointLoader.load_checkpoint(
        Path(folder, 'last_checkpoint').read_text()
    )['meta']


def run(work_dir, epochs, kind='OmniCheckpointHook', saver=(), **options):
    saver = dict(saver, type=kind, interval=1, save_best='error', rule='less')
    improve = Do(
        with_args=True, after_val_epoch=lambda r, metrics: metrics.update(error=-r.iter)
    )
    hooks = [improve, *options.get('hooks', ())]
    options.update(validation(), work_dir=work_dir, checkpoint=saver, hooks=hooks)
    return train(by_epoch(epochs), **options)
