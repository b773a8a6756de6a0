"""Lightning's parser, with short help and messages that name the nearest option."""

from argparse import ArgumentError
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser

from relit.metrics.directions import best_mode
from relit.runtime.errors import RelitError

from .entries import set_entries
from .help import short_help
from .mistakes import with_nearest_option
from .text import keep_strings_as_text

keep_strings_as_text()


class Parser(LightningArgumentParser):
    """jsonargparse also makes one of these for each class that a config names."""

    def format_help(self, *args: Any) -> str:
        return super().format_help(*args) if self._subcommands_action else short_help(self)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        super().error(with_nearest_option(message, getattr(ex, "subcommand_parser", self)), ex)

    def parse_args(self, args: Any = None, namespace: Any = None, *more: Any, **kwargs: Any) -> Any:
        before = dict(namespace.items()) if namespace else {}
        return set_entries(super().parse_args(args, namespace, *more, **kwargs), before)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Says which of several configs cannot be read."""
        try:
            return super().parse_path(path, *args, **kwargs)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise RelitError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} cannot be read; "
                "save the file as UTF-8"
            ) from error
        except ArgumentError as error:
            if str(error).startswith("Unexpected config"):
                error.message = f"{path}: holds no options, such as model: or data:"
            error.message = error.message.replace('"<unicode string>"', str(path))
            raise

    def _parse_common(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        # Only here can a `mode` that was left out be told from one that defaults have filled in.
        if kwargs.get("defaults"):
            _add_known_modes(cfg.get("trainer.callbacks"))
        return super()._parse_common(cfg, *args, **kwargs)


def _add_known_modes(callbacks: Any) -> None:
    for callback in callbacks if isinstance(callbacks, list) else filter(None, [callbacks]):
        if str(callback.get("class_path")).endswith((".ModelCheckpoint", ".EarlyStopping")):
            options = callback.get("init_args") or {}
            if options.get("mode") is None and (mode := best_mode(options.get("monitor") or "")):
                options["mode"] = mode
