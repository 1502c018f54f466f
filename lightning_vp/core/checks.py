"""Argument checks whose errors name the argument and what it accepts."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def number(name: str, value: float, *, low: float = 0.0, high: float = math.inf, allow_low: bool = False) -> float:
    """Return `value` as a float if it lies between `low` and `high`, both excluded unless `allow_low`."""
    wanted = f"a number in {'[' if allow_low else '('}{low:g}, {high:g})"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be {wanted}, but got {value!r}.")
    if not (low < value < high or (allow_low and value == low)):
        raise ValueError(f"`{name}` must be {wanted}, but got {value!r}.")
    return float(value)


def optional_number(name: str, value: float | None, *, allow_low: bool = False) -> float | None:
    """Return None, or `value` as a positive float."""
    return None if value is None else number(name, value, allow_low=allow_low)


def count(name: str, value: int, *, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    message = f"`{name}` must be a whole number of at least {least}, but got {value!r}."
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(message)
    if value < least:
        raise ValueError(message)
    return int(value)


def optional_count(name: str, value: int | None, *, least: int = 1) -> int | None:
    """Return None, or `value` as `count` checks it."""
    return None if value is None else count(name, value, least=least)


def flag(name: str, value: bool) -> bool:
    """Return `value` if it is a bool. The string "false" would otherwise switch a feature on."""
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return value


def choice(name: str, value: str, options: Collection[str]) -> str:
    """Return `value` if it is one of `options`."""
    if value not in options:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, options))}, but got {value!r}.")
    return value
