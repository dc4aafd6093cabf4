"""Each toolbox's visualizer, and the hook through which it draws predictions."""

from __future__ import annotations

from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, VISUALIZERS, DefaultScope
from mmengine.visualization import Visualizer

from ...compat.ancestry import is_a
from ...utils.errors import ConfigError
from ...utils.patching import overriding
from ...utils.settings import Settings, without_directives
from ..registry import TOOLBOXES, Drawing

#: Classes without names are drawn by their numbers, up to this one.
_MOST_UNNAMED = 25_000


def drawing_config(scope: str | None) -> dict[str, Any]:
    """Return the drawing settings of a toolbox's default runtime config."""
    drawing = _drawing_of(scope)
    if drawing is None:
        return {}
    backends = [dict(type='LocalVisBackend')]
    return dict(
        visualizer=dict(
            type=drawing.visualizer, name='visualizer', vis_backends=backends
        ),
        default_hooks=dict(visualization=dict(type=drawing.hook)),
    )


def is_drawing(hook: Hook) -> bool:
    """Return whether ``hook`` is a toolbox's visualization hook, and switched on."""
    return any(
        is_a(hook, f'{scope}.{drawing.hook}') and getattr(hook, drawing.switch)
        for scope in TOOLBOXES
        if (drawing := _drawing_of(scope))
    )


def build_visualizer(
    cfg: Config | Settings, scope: str | None, main: Visualizer | None = None
) -> Any:
    """Build the visualizer of ``cfg``, on the backends of any visualizer ``main``.

    The new visualizer never becomes mmengine's current one.
    """
    settings = without_directives(cfg.get('visualizer') or dict(type=Visualizer))
    with VISUALIZERS.switch_scope_and_registry(scope) as registry:
        kind = settings.pop('type')
        if isinstance(kind, str):
            kind = registry.get(kind)
        if kind is None:
            raise ConfigError(f'{cfg["visualizer"]["type"]} is not known in {scope}.')
        name = main.instance_name if main else 'visualizer'
        visualizer = kind(**{**settings, 'name': name, 'vis_backends': None})
    if main is not None:
        visualizer._vis_backends = main._vis_backends
    return visualizer


class Painter:
    """Draws data samples on their images, with a toolbox's visualizer.

    Args:
        cfg: A config, whose ``visualizer`` replaces the toolbox's default.
        scope: The toolbox.
        metainfo: The names and colours of the samples' classes.
    """

    def __init__(
        self, cfg: Config | Settings, scope: str | None, metainfo: Settings
    ) -> None:
        if (drawing := _drawing_of(scope)) is None:
            raise ConfigError(
                f'no visualizer of {scope} is known, so it cannot be drawn.'
            )
        cfg = cfg if cfg.get('visualizer') else drawing_config(scope)
        self._visualizer = visualizer = build_visualizer(cfg, scope)
        self._draw = getattr(visualizer, drawing.method)
        metainfo = {'classes': tuple(map(str, range(_MOST_UNNAMED))), **metainfo}
        count = len(metainfo['classes'])
        if len(metainfo.get('palette') or ()) < count:
            colours = np.random.default_rng(0).integers(256, size=(count, 3))
            metainfo['palette'] = list(map(tuple, colours.tolist()))
        visualizer.dataset_meta = metainfo
        if drawing.metainfo_method:
            getattr(visualizer, drawing.metainfo_method)(metainfo)

    def draw(self, image: np.ndarray, sample: Any, truth: bool = False) -> np.ndarray:
        """Return an RGB ``image`` with a sample's prediction, or its ``truth``."""
        from ...utils.plotting import without_formulas  # slow to import

        pictures = []

        def keep(name: str, picture: np.ndarray, *args: Any, **kwargs: Any) -> None:
            pictures.append(picture)

        with overriding(self._visualizer, add_image=keep), without_formulas():
            self._draw(
                name='',
                image=image.copy(),
                data_sample=sample,
                draw_gt=truth,
                draw_pred=not truth,
            )
        return image if pictures[0] is None else pictures[0]


def build_drawing_hook(
    cfg: Config | Settings, scope: str | None, visualizer: Visualizer, main: Any
) -> Hook:
    """Build the visualization hook of ``cfg``, on ``visualizer``.

    It draws, and shows, if the hook ``main`` does.
    """
    settings = (cfg.get('default_hooks') or {}).get('visualization')
    drawing = _drawing_of(scope)
    if not settings or drawing is None:
        return Hook()
    settings = dict(settings)
    if main is not None:
        settings.update({drawing.switch: True, 'show': main.show})
    if not settings.get(drawing.switch):
        return Hook()
    with DefaultScope.overwrite_default_scope(scope):
        hook = HOOKS.build(settings)
    hook._visualizer = visualizer
    return hook


def can_draw(scope: str | None) -> bool:
    """Return whether a ``Painter`` knows the toolbox."""
    return _drawing_of(scope) is not None


def _drawing_of(scope: str | None) -> Drawing | None:
    return TOOLBOXES[scope].drawing if scope in TOOLBOXES else None
