"""Train on 20 labelled digits, alone and then mixed with MNIST, and compare."""

from __future__ import annotations

import argparse
import contextlib
import io
from pathlib import Path

from mmengine.config import Config
from mmengine.runner import Runner, find_latest_checkpoint

from ..evaluation.history_hook import eval_history
from ..sources.config_files import find_config


def main() -> None:
    """Run the demo."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--work-dir', default='work_dirs/demo', type=Path)
    work_dir = parser.parse_args().work_dir
    for name in ('target_only', 'ratio'):
        print(f'Training configs/demo/{name}.py', flush=True)
        cfg = Config.fromfile(find_config(f'mmext_omni::demo/{name}.py'))
        cfg.work_dir = str(work_dir / name)
        with contextlib.redirect_stdout(io.StringIO()):  # the log file has it all
            runner = Runner.from_cfg(cfg)
            runner.train()
            first, *_, last = (record['metrics'] for record in eval_history(runner))
            accuracy = runner.test()['accuracy']
        keys = {'digits, val': 'accuracy', 'MNIST, val': 'mnist/accuracy'}
        for label, key in keys.items():
            print(f'  {label:13}  {first[key]:.1f}% before, {last[key]:.1f}% after')
        print(f'  digits, test   {accuracy:.1f}% after {runner.train_loop.steps} steps')
        print(f'  log            {runner.logger.log_file}')
        print(f'  checkpoint     {find_latest_checkpoint(runner.work_dir)}')


if __name__ == '__main__':
    main()
