"""Train any mmengine config."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack

from mmengine.config import Config
from mmengine.device import get_device

from ..checkpointing.checkpoint_hook import OmniCheckpointHook
from ..checkpointing.lock import check_not_in_use
from ..checkpointing.lr_schedule import SCHEDULE_CHOICES
from ..checkpointing.signals import exiting_on_signal
from ..checkpointing.work_dir import CheckpointFolders, check_no_orphan_checkpoints
from ..checkpointing.work_dir_hook import WorkDirHook
from ..compat.loops import names_stock_loop
from ..evaluation.switching_off import disable_validation
from ..utils.errors import USE_OMNI_LOOP, ConfigError
from ..utils.settings import type_name
from .common import add_run_arguments, load_run_config
from .launch import launch


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_arguments(parser)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help="resume from this checkpoint, or else from the work dir's latest",
    )
    parser.add_argument(
        '--resume-schedule',
        choices=SCHEDULE_CHOICES,
        help='whose learning rate a resume follows, if the config has another',
    )
    parser.add_argument('--amp', action='store_true', help='train in mixed precision')
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help='scale the LR by the total batch over auto_scale_lr.base_batch_size',
    )
    parser.add_argument(
        '--no-validate', action='store_true', help='evaluate nothing during training'
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_args(argv)
    with launch(args.traceback) as current, ExitStack() as starting:
        starting.enter_context(exiting_on_signal())
        runner = current.build_runner(_configure(args))
        if not any(isinstance(hook, OmniCheckpointHook) for hook in runner.hooks):
            starting.close()  # nothing would save, so a signal kills as usual
        WorkDirHook.of(runner).enter(runner)
        runner.train()


def _configure(args: argparse.Namespace) -> Config:
    cfg = load_run_config(args)
    if cfg.get('train_cfg') is None:
        raise ConfigError(f'{cfg.filename} has no train_cfg, so nothing to train.')
    check_not_in_use(cfg.work_dir)
    if args.resume is not None:
        _choose_checkpoint(cfg, args.resume)
    if args.resume_schedule is not None:
        _choose_schedule(cfg, args.resume_schedule)
    if args.amp:
        _enable_amp(cfg)
    if args.auto_scale_lr:
        _enable_lr_scaling(cfg)
    if args.no_validate:
        disable_validation(cfg)
    return cfg


def _choose_checkpoint(cfg: Config, checkpoint: str) -> None:
    saver = (cfg.get('default_hooks') or {}).get('checkpoint')
    others = (h for h in cfg.get('custom_hooks') or () if 'Checkpoint' in type_name(h))
    folders = CheckpointFolders(cfg.work_dir, [saver, *others])
    if checkpoint != 'auto':
        cfg.resume, cfg.load_from = True, checkpoint
    elif folders.has_latest_checkpoint():
        cfg.resume, cfg.load_from = True, None
    else:  # a first start, which keeps any pretrained weights of `load_from`
        check_no_orphan_checkpoints(folders)
        if os.environ.get('RANK', os.environ.get('SLURM_PROCID', '0')) == '0':
            print(f'Nothing to resume in {cfg.work_dir}: starting afresh.')


def _choose_schedule(cfg: Config, choice: str) -> None:
    if names_stock_loop(cfg.train_cfg):
        raise ConfigError(
            f'--resume-schedule needs an Omni train loop. {USE_OMNI_LOOP}.'
        )
    cfg.train_cfg.resume_schedule = choice


def _enable_amp(cfg: Config) -> None:
    if get_device() in ('cpu', 'mps'):
        raise ConfigError(
            "--amp needs a GPU for mmengine's AmpOptimWrapper. Leave it out."
        )
    name = type_name({'type': 'OptimWrapper', **cfg.optim_wrapper})
    if name == 'OptimWrapper':
        cfg.optim_wrapper.type = 'AmpOptimWrapper'
        cfg.optim_wrapper.setdefault('loss_scale', 'dynamic')
    elif name != 'AmpOptimWrapper':
        raise ConfigError(
            f'--amp can only replace an OptimWrapper, but optim_wrapper.type is '
            f'{name!r}. Set up mixed precision in the config.'
        )


def _enable_lr_scaling(cfg: Config) -> None:
    if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
        raise ConfigError(
            '--auto-scale-lr needs the total batch that the LR was tuned for. Add '
            'auto_scale_lr=dict(base_batch_size=...) to the config.'
        )
    cfg.auto_scale_lr.enable = True


if __name__ == '__main__':
    main()
