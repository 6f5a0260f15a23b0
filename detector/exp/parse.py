"""Reading, setting and checking an experiment's settings by name."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, get_type_hints

from loguru import logger

from detector.errors import SettingError, did_you_mean
from detector.exp.settings import Settings
from detector.exp.values import convert

TYPES = get_type_hints(Settings, include_extras=True)

_PLAIN = (bool, int, float, str)


class Defaults:
    """The settings in a direct subclass replace our defaults, and like them give way to a checkpoint's."""


def parse_overrides(words: Sequence[str]) -> dict[str, str]:
    """`key=value` and YOLOX's `key value`, in any mix."""
    pairs, remaining = {}, iter(words)
    for word in remaining:
        name, equals, text = word.partition("=")
        if (value := text if equals else next(remaining, None)) is None:
            raise SettingError(f"{name} has no value: write {name}=VALUE.")
        pairs[name.replace("-", "_")] = value
    return pairs


def override(exp: Settings, name: str, value: Any) -> None:
    """Set a setting, or an attribute that the experiment has invented."""
    if name in TYPES:
        setattr(exp, name, _converted(name, value))
    elif name in (invented := dict(_invented(exp))):
        setattr(exp, name, parsed_like(invented[name], name, value))
    else:
        hint = did_you_mean(name, [*TYPES, *invented]) or " docs/settings.md lists them all."
        raise SettingError(f"There is no setting {name!r}.{hint}")


def normalize(exp: Settings) -> None:
    """Check every setting that was given, and store it as a plain value of its type."""
    for name in TYPES:
        value = getattr(exp, name)
        if not _identical(plain := _converted(name, value), value):
            setattr(exp, name, plain)


def warn_about_misspellings(exp: Settings, where: object) -> None:
    """Files may invent attributes, so one that looks like a setting is only warned about."""
    for name, _ in _invented(exp):
        if hint := did_you_mean(name, TYPES, cutoff=0.8):
            logger.warning(f"{where}: {name!r} is not a setting, so it changes nothing by itself.{hint}")


def is_set(exp: Settings, name: str) -> bool:
    """Whether the user gave this setting. A preset's base size is only a default, as is all in a `Defaults`."""
    owner = next(scope for scope in (exp, *type(exp).__mro__) if name in vars(scope))
    is_base_size = name == "input_size" and owner is not exp and owner.__module__ == "detector.exp.presets"
    is_default = owner is Settings or Defaults in getattr(owner, "__bases__", ())
    return not is_default and not is_base_size and getattr(exp, name) is not None


def settings_of(exp: Settings) -> dict[str, Any]:
    """Everything that is saved with a run: the settings, and invented attributes with plain values."""
    invented = {name: value for name, value in _invented(exp) if _is_plain(value)}
    return {name: getattr(exp, name) for name in TYPES} | invented


def _identical(plain: Any, value: Any) -> bool:
    """Equal in type too: a NumPy number equals a plain one, but cannot be saved."""
    if type(plain) is not type(value):
        return False
    if isinstance(plain, tuple):
        return len(plain) == len(value) and all(map(_identical, plain, value))
    return plain == value


def _converted(name: str, value: Any) -> Any:
    default = getattr(Settings, name)
    means_unset = value is None or (isinstance(value, str) and value.lower() in ("", "none", "auto"))
    if means_unset and default in (None, ()):
        return default
    try:
        return convert(value, TYPES[name])
    except ValueError as error:
        raise SettingError(f"{name} is {value!r}, but {error}") from None


def parsed_like(current: Any, name: str, value: Any) -> Any:
    """Text parsed to the type that an invented attribute has now."""
    if not isinstance(value, str):
        return value
    if type(current) in _PLAIN:
        try:
            return convert(value, type(current))
        except ValueError as error:
            raise SettingError(f"{name} is {value!r}, but {error}") from None
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    return value


def _invented(exp: Settings) -> Iterator[tuple[str, Any]]:
    attributes = {
        name: value for scope in (*type(exp).__mro__[::-1], exp) for name, value in vars(scope).items()
    }
    for name, value in attributes.items():
        if name not in TYPES and not name.startswith("_") and not hasattr(value, "__get__"):
            yield name, value


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return value is None or (
        type(value) in _PLAIN and (type(value) is not float or abs(value) < float("inf"))
    )
