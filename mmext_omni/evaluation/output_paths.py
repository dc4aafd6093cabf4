"""Gives each set separate paths for the files that its metrics and the hooks write."""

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
    """Change the paths at which ``evaluator`` would overwrite the files of ``main``.

    Args:
        main: The main set's evaluator.
        evaluator: The other set's evaluator.
        name: The other set's name, which goes into its paths.
        with_test_outputs: Also give ``evaluator`` the outputs that a test script has
            set only on ``main``.
    """
    for main_metric in main.metrics:
        same_type = [
            metric for metric in evaluator.metrics if type(metric) is type(main_metric)
        ]
        if with_test_outputs and not same_type and isinstance(main_metric, DumpResults):
            same_type = [copy.deepcopy(main_metric)]
            evaluator.metrics += same_type
        for key in (*OUTPUT_FOLDERS, *OUTPUT_FILES):
            if not (path := getattr(main_metric, key, None)):
                continue
            paths_to_replace = [path]
            if with_test_outputs and key == SET_BY_SCRIPT:
                paths_to_replace.append(None)
            for metric in same_type:
                if getattr(metric, key, None) in paths_to_replace:
                    setattr(
                        metric,
                        key,
                        _path_for_set(key, os.fspath(path), safe_name(name)),
                    )


def _path_for_set(key: str, path: str, name: str) -> str:
    if key in OUTPUT_FOLDERS:
        folder = os.path.join(path, name)
        os.makedirs(folder, exist_ok=True)
        return folder
    stem, suffix = (path, '') if key.endswith('prefix') else os.path.splitext(path)
    return f'{stem}_{name}{suffix}'


@contextmanager
def separating_pictures(runner: Runner, name: str | None) -> Iterator[None]:
    """Give the pictures drawn in the context a set's name, as folder or prefix."""
    with ExitStack() as stack:
        if name is not None:
            name = safe_name(name)
            add_image = runner.visualizer.add_image

            def add_named(image_name: str, *args: object, **kwargs: object) -> None:
                add_image(f'{name}_{image_name}', *args, **kwargs)

            stack.enter_context(overriding(runner.visualizer, add_image=add_named))
            for hook in runner.hooks:
                key = picture_folder(hook)
                if key and getattr(hook, key):
                    folder = getattr(hook, key)
                    set_folder = {key: os.path.join(folder, name)}
                    stack.enter_context(overriding(hook, **set_folder))
        yield
