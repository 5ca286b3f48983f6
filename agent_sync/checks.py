"""Checks on the numbers that users pass, so that a bad one fails where it is written."""

from __future__ import annotations


def check_seconds(name: str, value: object) -> None:
    """Accept None or a duration."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Accept None or a whole number from `least` up."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}.")
