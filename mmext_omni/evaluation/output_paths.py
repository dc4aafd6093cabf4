"""Gives each set a place of its own for what its metrics and the hooks write."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmengine.evaluator import DumpResults, Evaluator
from mmengine.runner import Runner

from ..toolboxes.common.hooks import picture_folder
from ..toolboxes.common.metrics import OUTPUT_FILES, OUTPUT_FOLDERS, SET_BY_SCRIPT
from ..utils.files import safe_name
from ..utils.patching import overriding


def separate_output_paths(
    main: Evaluator, evaluator: Evaluator, name: str, with_test_outputs: bool
) -> None:
    """Move what ``evaluator`` would write over the files of ``main``.

    Args:
        main: The main set's evaluator.
        evaluator: That of the set ``name``.
        name: Goes into its paths.
        with_test_outputs: Also give it what a test script has asked of ``main`` alone.
    """
    for model in main.metrics:
        twins = [one for one in evaluator.metrics if type(one) is type(model)]
        if with_test_outputs and not twins and isinstance(model, DumpResults):
            twins = [copy.deepcopy(model)]
            evaluator.metrics += twins
        for key in (*OUTPUT_FOLDERS, *OUTPUT_FILES):
            if not (path := getattr(model, key, None)):
                continue
            taken = (
                (path, None) if with_test_outputs and key == SET_BY_SCRIPT else (path,)
            )
            for twin in (one for one in twins if getattr(one, key, None) in taken):
                setattr(twin, key, _own_path(key, os.fspath(path), safe_name(name)))


def _own_path(key: str, path: str, name: str) -> str:
    if key in OUTPUT_FOLDERS:
        os.makedirs(folder := os.path.join(path, name), exist_ok=True)
        return folder
    stem, suffix = (path, '') if key.endswith('prefix') else os.path.splitext(path)
    return f'{stem}_{name}{suffix}'


@contextmanager
def separating_pictures(runner: Runner, name: str | None) -> Iterator[None]:
    """Inside, pictures go to a folder of the set, or have its name in front."""
    with ExitStack() as stack:
        if name is not None:
            name, add_image = safe_name(name), runner.visualizer.add_image

            def add_named(image_name: str, *args: object, **kwargs: object) -> None:
                add_image(f'{name}_{image_name}', *args, **kwargs)

            stack.enter_context(overriding(runner.visualizer, add_image=add_named))
            for hook in runner.hooks:
                if (key := picture_folder(hook)) and (folder := getattr(hook, key)):
                    own_folder = {key: os.path.join(folder, name)}
                    stack.enter_context(overriding(hook, **own_folder))
        yield
