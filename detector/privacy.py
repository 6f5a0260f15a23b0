"""Keeping secrets, and the paths of this machine, out of what users pass on. Both are known by their look."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|cookie|webhook|bearer"
    r"|(token|(api|access|private|license)key)s?(?![a-z])|(?<![a-z])(keys?|auth|pass|pwd?|pin|pat|jwt|dsn)(?![a-z])"
)
_SECRET_IN_TEXT = re.compile(
    r"(?i:(?<=token[=:])|(?<=password[=:])|(?<=secret[=:])|(?<=key[=:])|(?<=pwd=)|(?<=bearer ))\s*[^\s;,]+"
    r"|\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA)(?=[\w-]*[A-Z])[\w-]{16,}"
)
"""What follows `password=` and the like, and the tokens of well-known services."""
_URL = re.compile(r"\b[a-zA-Z][\w+.-]*://\S+")
_PLAIN_SEGMENT = re.compile(r"[\w-]{0,15}(\.\w{1,5})?")
_LARGEST_COUNT = 99_999
"""Up to this, a number with a name such as `num_tokens` is taken for a count."""


def without_secrets(name: str, value: Any) -> Any:
    """Return a named plain value as it may be logged and stored."""
    if type(value) in (tuple, list):
        return type(value)(without_secrets(name, item) for item in value)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    could_be_secret = value if isinstance(value, str) else type(value) is int and value > _LARGEST_COUNT
    if could_be_secret and _SECRET_NAME.search(words):
        return HIDDEN
    return redacted(value) if isinstance(value, str) and not PurePath(value).is_absolute() else value


def redacted(text: str) -> str:
    """Return text without the tokens in it, or the credentials of its URLs."""
    return _SECRET_IN_TEXT.sub(HIDDEN, _URL.sub(lambda url: public_url(url[0]), text))


def public_url(url: str) -> str:
    """Keep only the scheme, the host and the plain words of the path. Any other part may be a password or a key."""
    scheme, _, rest = url.partition("://")
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    after = rest.removeprefix(authority)
    if "@" in after:  # Either side of it may be the password.
        return f"{scheme}://{HIDDEN}"
    segments = re.split(r"[?#]", after)[0].split("/")
    path = "/".join(segment if _PLAIN_SEGMENT.fullmatch(segment) else HIDDEN for segment in segments)
    host = re.split(r"[^\w.:\[\]-]", authority.rpartition("@")[2])[0]
    return f"{scheme}://{host}{path}"


def holds_path(value: Any) -> bool:
    """Whether a plain value is an absolute path or mentions the user's home, or has such an item."""
    if isinstance(value, tuple | list):
        return any(map(holds_path, value))
    return isinstance(value, str) and (PurePath(value).is_absolute() or f"{_home()}{os.sep}" in value)


def short_names(paths: Iterable[str], root: Path | None = None) -> dict[str, str]:
    """Name files for a reader: from `root` on, or else by as few of their last folders as tell them all apart."""
    home, names, others = _home(), {}, {}
    for path in paths:
        whole = PurePath(os.path.abspath(path))  # noqa: PTH100  A link keeps its own name.
        if root is not None and whole.is_relative_to(root):
            names[path] = whole.relative_to(root).as_posix()
        else:
            others[path] = (
                ("~", *whole.parts[len(home.parts) :]) if whole.is_relative_to(home) else whole.parts[1:]
            )
    depth, distinct = 2, set(others.values())
    while len({parts[-depth:] for parts in distinct}) < len(distinct):
        depth += 1
    return names | {path: "/".join(parts[-depth:]) for path, parts in others.items()}


def short_name(path: str | Path) -> str:
    """Name a file by its folder and its own name."""
    return short_names([str(path)])[str(path)]


def _home() -> PurePath:
    return PurePath(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111  Path raises if there is none.
