"""Score a checkpoint on a config's test sets."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from mmengine.config import Config

from ..extension import has_omni_training
from ..loops.hooks import add_model_hooks
from ..loops.stock_loops import map_stock_loops
from ..state.shards import leaving_optimizer_unread
from ..utils.errors import ConfigError
from ..utils.settings import type_name
from .common import add_run_arguments, load_run_config
from .launch import launch

_OMNI_LOOP = 'mmext_omni.loops.evaluate.ValidationAsTestLoop'


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_arguments(parser)
    parser.add_argument('checkpoint', help='a path or a URL')
    parser.add_argument(
        '--val', action='store_true', help="score the config's validation sets instead"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_args(argv)
    with launch(args.traceback) as current:
        cfg = load_run_config(args)
        cfg.load_from, cfg.resume = args.checkpoint, False
        if args.val:
            _test_on_validation_sets(cfg)
        if cfg.get('test_cfg') is None:
            raise ConfigError(
                f'{cfg.filename} has no test_cfg. Add one, or pass --val to score the '
                'validation sets.'
            )
        with leaving_optimizer_unread():
            runner = current.build_runner(cfg)
            add_model_hooks(runner)
            if has_omni_training(runner):
                map_stock_loops(runner, 'test')
            runner.test()


def _test_on_validation_sets(cfg: Config) -> None:
    # Not `runner.val()`, which would also run `save_best` and the schedulers.
    loops = dict(ValLoop='TestLoop', OmniValLoop=_OMNI_LOOP)
    if cfg.get('val_cfg') is None:
        raise ConfigError(f'--val needs a val_cfg, and {cfg.filename} has none.')
    name = type_name({'type': 'ValLoop', **cfg.val_cfg})
    if name not in loops:
        raise ConfigError(f'--val knows no test loop for {name!r}. Write a test_cfg.')
    cfg.test_cfg = {**cfg.val_cfg, 'type': loops[name]}
    cfg.test_dataloader, cfg.test_evaluator = cfg.val_dataloader, cfg.val_evaluator


if __name__ == '__main__':
    main()
