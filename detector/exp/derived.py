"""Values on an experiment that the user did not give.

They are readable like any other, but never count as given: the next use of the experiment starts by forgetting them.
"""

import copy
from collections.abc import Mapping
from typing import Any

from detector.exp.checks import check_settings
from detector.exp.experiment import Exp
from detector.exp.settings import (
    TYPES,
    Scope,
    followers,
    frozen_error,
    in_scope,
    is_given,
    is_unset,
    override,
)


def as_given(exp: Exp, **more: Any) -> Exp:
    """Return a checked copy of what the user gave, with those of `more` settings that are not None."""
    exp = copy.copy(exp)
    forget_derived(exp)
    for name, value in more.items():
        if value is not None:
            override(exp, name, value)
    check_settings(exp)
    return exp


def derive(exp: Exp, **values: Any) -> None:
    """Give these settings derived values, whatever they were."""
    if exp._frozen and values:
        raise frozen_error(next(iter(values)))
    replaced = {name: (vars(exp)[name],) if name in vars(exp) else () for name in values}
    vars(exp).update(values, _derived=replaced | dict(exp._derived))


def carry(exp: Exp, names: set[str]) -> None:
    """Let these derived settings count as given for this run, since the user gave them to an earlier one."""
    exp._carried |= names


def fill(exp: Exp, **values: Any) -> None:
    """Derive those of these settings that are still unset."""
    derive(exp, **{name: value for name, value in values.items() if is_unset(exp, name)})


def inherit(exp: Exp, saved: Mapping[str, Any], left_out: set[str], same_data: bool = False) -> None:
    """Take the settings that were not given from `saved`, unless one that was given makes them obsolete.

    With `same_data`, another `data_dir` is taken for the same dataset in a new place.
    """
    changed = {name for name in TYPES if is_given(exp, name) and getattr(exp, name) != saved.get(name)}
    if same_data and saved.get("data_dir"):
        changed -= {"data_dir", "extra_data"}
    left_out = left_out.union(in_scope(Scope.MACHINE), *map(followers, changed))
    derive(exp, **{n: saved[n] for n in TYPES.keys() & saved.keys() - left_out if not is_given(exp, n)})


def forget_derived(exp: Exp) -> None:
    """Unset all that was derived for an earlier run."""
    vars(exp).pop("_frozen", None)
    vars(exp).pop("_carried", None)
    for name, replaced in vars(exp).pop("_derived", {}).items():
        vars(exp).pop(name, None)
        if replaced:
            [vars(exp)[name]] = replaced


def frozen(exp: Exp) -> Exp:
    """Refuse any change of this experiment's settings from now on, and return it."""
    exp._frozen = True
    return exp


def variant(exp: Exp, **values: Any) -> Exp:
    """Return a frozen copy of a run's experiment, with these values."""
    exp = copy.copy(exp)
    exp._frozen = False
    derive(exp, **values)
    return frozen(exp)


def publish(resolved: Exp, exp: Exp) -> None:
    """Let the user's own experiment show what its resolved copy ran with."""
    for name in TYPES.keys() - vars(resolved).keys():
        vars(exp).pop(name, None)
    vars(exp).update(vars(resolved), _frozen=False)
