"""Parses ``train_cfg``, for the train loops and for every tool."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mmengine.config import Config

from ..mixing.base import Mix
from ..utils.errors import error_context
from ..utils.seeding import preserve_generators
from ..utils.settings import Settings
from .like import LikeResolver
from .names import check_name, name_entries

#: The keys that say how to resume, or that a run writes into its own config. A resume
#: does not count them as changes of the config.
KEYS_IGNORED_ON_RESUME = ('resume_schedule', 'strict_resume', 'source_order')


@dataclass(frozen=True)
class TrainSpec:
    """The keys that an Omni train loop adds to ``train_cfg``.

    To add a key, add a field here, and read it from the loop's ``spec``.

    Args:
        sources: Further dataloader dicts, by name or as a list. Each may have
            ``like``, ``labels``, ``loss_weight`` and ``max_bad_samples``.
        source_order: The sources' names, if not in the order of ``sources``.
        classes: The model's classes: ``'union'`` for those of all sources, a list, or
            a dict with one of those for each task. Defaults to main's.
        mix: A config from ``MIXES``. Defaults to ``RatioMix`` with all ones.
        main_name: The name of the main source.
        epoch_length: Iterations per epoch, in place of the mix's default.
        source_key: Also put the source's name in each batch, under this key.
        strict_resume: Refuse to resume a source whose size or global batch has
            changed. If ``False``, it starts a new pass.
        resume_schedule: Whose learning rate a resume follows: ``'checkpoint'`` or
            ``'config'``. By default, a resume under another schedule is refused.
        norm_statistics: The source whose running statistics BatchNorm keeps, or
            ``'all'`` to average over the sources. Defaults to main, or to the source
            that the mix trains for.
        device_prefetch: Copy the next batch to the GPU while this one trains.
        flat_log_keys: Send this package's keys to the vis backends without a slash.
    """

    sources: Settings | Sequence[object] | None = None
    source_order: Sequence[str] | None = None
    classes: str | Sequence[str] | Settings | None = None
    mix: Settings | Mix | None = None
    main_name: str = 'main'
    epoch_length: int | None = None
    source_key: str | None = None
    strict_resume: bool = True
    resume_schedule: str | None = None
    norm_statistics: str | None = None
    device_prefetch: bool = False
    flat_log_keys: bool = False

    @classmethod
    def key_names(cls) -> list[str]:
        """List the keys that an Omni train loop adds to ``train_cfg``."""
        return [field.name for field in fields(cls)]

    @classmethod
    def parse(cls, train_cfg: Settings) -> TrainSpec:
        """Read the keys of ``train_cfg`` that are not the stock loop's."""
        return cls(
            **{key: train_cfg[key] for key in cls.key_names() if key in train_cfg}
        )

    @classmethod
    def stock_arguments(cls, train_cfg: Settings) -> dict[str, Any]:
        """Return the keys of ``train_cfg`` that ``parse`` leaves to the stock loop."""
        omni_keys = cls.key_names()
        return {key: value for key, value in train_cfg.items() if key not in omni_keys}

    @property
    def mix_config(self) -> Settings | Mix:
        """``mix``, or its default."""
        return dict(type='RatioMix') if self.mix is None else self.mix

    @property
    def source_names(self) -> list[str]:
        """The names of the training sources, main first."""
        return [self.main_name, *self._beside_main()]

    def entries(
        self, main: object, read_config: Callable[[str], Config]
    ) -> dict[str, Any]:
        """Return each source's dataloader dict or loader, with ``like`` resolved.

        Args:
            main: ``train_dataloader``. It comes first. ``None`` gives no entries.
            read_config: Loads a config file by the name that ``like`` gives.
        """
        if main is None:
            return {}
        others = self.source_names[1:]
        resolved = {name: self.entry(name, main, read_config) for name in others}
        return {self.main_name: main, **resolved}

    def entry(
        self, name: str, main: object, read_config: Callable[[str], Config]
    ) -> Any:
        """Return one of the ``entries`` beside main."""
        others = self._beside_main()
        resolver = LikeResolver({self.main_name: main, **others}, read_config)
        with error_context(f'source {name!r}'), preserve_generators():
            return resolver.resolve(others[name], (name,))

    def _beside_main(self) -> dict[str, Any]:
        check_name(self.main_name, {})
        reserved = {self.main_name: 'train_dataloader has it; see main_name'}
        return name_entries(self.sources, reserved, self.source_order)
