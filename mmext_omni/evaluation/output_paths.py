"""Gives each set separate paths for the files that its metrics and the hooks write."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from mmengine.evaluator import DumpResults, Evaluator
from mmengine.runner import Runner

from ..toolboxes.common.hooks import picture_folder
from ..toolboxes.common.metrics import (
    OUTPUT_FILES,
    OUTPUT_FOLDERS,
    SET_BY_SCRIPT,
    fills_folder_of_prefix,
)
from ..utils.files import safe_name
from ..utils.patching import overriding
from ..utils.settings import values_of


def map_output_paths(evaluator: Any, convert: Callable[[Any, str, str], str]) -> Any:
    """Return an evaluator's config, with ``convert(metric, key, path)`` for each path.

    Output paths must change before it is built: a metric derives others from them, and
    ``CityScapesMetric`` empties its folder.
    """
    if isinstance(evaluator, (list, tuple)):
        return type(evaluator)(map_output_paths(one, convert) for one in evaluator)
    if not isinstance(evaluator, Mapping):
        return evaluator
    return {
        key: convert(evaluator, key, os.fspath(value))
        if key in (*OUTPUT_FOLDERS, *OUTPUT_FILES) and _is_path(value)
        else map_output_paths(value, convert)
        for key, value in evaluator.items()
    }


def with_own_outputs(evaluator: Any, name: str, taken: object, written: object) -> Any:
    """Return an evaluator's config, with the set's ``name`` in its output paths.

    Args:
        evaluator: The config of the set's evaluator.
        name: The set's name.
        taken: The configs of the evaluators whose paths it must not use.
        written: What the set's own entry says of it. Those paths stay, unless taken.
    """

    def own(metric: object, key: str, path: str) -> str:
        mine, theirs = (map(str, values_of(key, cfg)) for cfg in (written, taken))
        claim = os.path.dirname if fills_folder_of_prefix(metric) else str
        is_free = path in mine and claim(path) not in map(claim, theirs)
        return path if is_free else _path_for_set(metric, key, path, safe_name(name))

    return map_output_paths(evaluator, own)


def _is_path(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and bool(value)


def separate_output_paths(
    main: Evaluator, evaluator: Evaluator, name: str, with_test_outputs: bool
) -> None:
    """Change the paths at which ``evaluator`` would overwrite the files of ``main``.

    This is for metrics that were given as objects, or changed once they were built.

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
            path: Any = getattr(main_metric, key, None)
            if not _is_path(path):
                continue
            paths_to_replace: list[object] = [path]
            if with_test_outputs and key == SET_BY_SCRIPT:
                paths_to_replace.append(None)
            for metric in same_type:
                if getattr(metric, key, None) in paths_to_replace:
                    own = _path_for_set(metric, key, os.fspath(path), safe_name(name))
                    setattr(metric, key, own)
                    if key in OUTPUT_FOLDERS:  # which its constructor would have made
                        os.makedirs(own, exist_ok=True)


def _path_for_set(metric: object, key: str, path: str, name: str) -> str:
    if fills_folder_of_prefix(metric):
        return os.path.join(os.path.dirname(path), name, os.path.basename(path))
    if key in OUTPUT_FOLDERS:
        return os.path.join(path, name)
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
