"""Run every task of a trained model on images, and draw and save the results."""

from __future__ import annotations

import argparse
import os
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from rich.progress import track

from ..compat.runner import scratch_globals
from ..predict import OmniPredictor
from ..utils.errors import ConfigError, SampleError
from ..utils.files import replacing, safe_name
from .common import add_config_flags, short_errors


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's flags."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config', help="the run's config file")
    parser.add_argument('checkpoint', help='a path or a URL')
    parser.add_argument(
        'images',
        nargs='+',
        type=Path,
        metavar='IMAGE',
        help='a file, or a folder of them',
    )
    parser.add_argument(
        '--out',
        required=True,
        type=Path,
        metavar='DIR',
        help='gets a folder for each task',
    )
    parser.add_argument('--tasks', nargs='+', help='by default all')
    parser.add_argument(
        '--main-pipeline',
        action='store_true',
        help="give all tasks main's test pipeline, so that tied modules can run once",
    )
    parser.add_argument('--device', help='by default a GPU, if there is one')
    add_config_flags(parser)
    return parser


def find_images(paths: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Map each image to its name in the results: its path from the images' folder."""
    files, suffixes = [], Image.registered_extensions()
    for path in (Path(os.path.abspath(path.expanduser())) for path in paths):
        inside = (
            file
            for file in sorted(path.rglob('*'))
            if suffixes.get(file.suffix.lower()) in Image.OPEN
            and file.is_file()
            and not (file.name.startswith('.') or out in file.parents)
        )
        found = [path] if path.is_file() else list(inside)
        if not found:
            raise ConfigError(
                f'there is no image at {path}. Name a file, or a folder of them.'
            )
        if out in path.parents:
            raise ConfigError(
                f'{path} is in --out, and might be overwritten. Choose another.'
            )
        files += found
    root = os.path.commonpath([file.parent for file in files])
    return {file: file.relative_to(root) for file in files}


def save_results(predictor: OmniPredictor, image: Path, out: Path, name: Path) -> None:
    """Write each task's picture and data sample for one image."""
    samples = predictor(image)
    for task, picture in predictor.draw(image, samples).items():
        path = out / safe_name(task) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(f'{path}.png')) as draft:
            Image.fromarray(picture).save(draft, 'png', compress_level=1)
        sample = samples[task].cpu()
        if 'seg_logits' in sample:  # hundreds of megabytes for a street scene
            del sample.seg_logits
        with replacing(Path(f'{path}.pkl')) as draft:
            draft.write_bytes(pickle.dumps(sample))


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args = make_parser().parse_intermixed_args(argv)
    out, failures = Path(os.path.abspath(args.out.expanduser())), 0
    with short_errors(args.traceback), scratch_globals():
        images = find_images(args.images, out)
        predictor = OmniPredictor(
            args.config,
            args.checkpoint,
            args.tasks,
            args.main_pipeline,
            args.device,
            args.cfg_options,
        )
        tasks = ', '.join(predictor.painters)
        for image, name in track(images.items(), '', disable=not sys.stdout.isatty()):
            try:
                save_results(predictor, image, out, name)
            except SampleError as error:
                failures += 1
                print(f'error: {error}', file=sys.stderr)
    print(
        f'Wrote the results of {tasks} to {out}, '
        f'for {len(images) - failures} of {len(images)} images.'
    )
    if failures:
        raise SystemExit(1)


if __name__ == '__main__':
    main()
