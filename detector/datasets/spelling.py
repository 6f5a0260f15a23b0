"""Which spellings are one class: `Fish` and `fish` are, unless one list of classes holds both, as an alphabet does."""

from collections import Counter
from collections.abc import Collection, Iterable


def common_spellings(lists: Iterable[Collection[str]]) -> dict[str, str]:
    """Map every name in some lists of classes, in order of appearance, to the first spelling of its class."""
    lists = list(lists)
    uses = (Counter(map(str.casefold, set(names))) for names in lists)
    told_apart = {key for counts in uses for key, total in counts.items() if total > 1}
    first: dict[str, str] = {}
    return {
        name: name if name.casefold() in told_apart else first.setdefault(name.casefold(), name)
        for names in lists
        for name in names
    }


def spelled_as(names: Collection[str], classes: Collection[str]) -> list[str]:
    """Return the names as `classes` spells them. Those that it lacks stay as they are."""
    spelling = common_spellings([classes, names])
    return [spelling[name] for name in names]


def respellings(lists: Iterable[Collection[str]]) -> list[str]:
    """Return a phrase for each name that is taken for another spelling."""
    return [f"{name!r} is {first!r}" for name, first in common_spellings(lists).items() if name != first]
