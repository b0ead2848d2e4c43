"""Exceptions for invalid user input, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class DondoError(Exception):
    """Invalid input. The message names the cause and the remedy."""


class AudioError(DondoError):
    """One recording is unusable. A caller may skip it and continue with the others."""


class JobInterrupted(Exception):
    """A job received a stop request, and has saved its state."""


def require_package(package: str, feature: str) -> None:
    """Raise `DondoError` if the optional dependency `package`, which `feature` requires, is not installed."""
    if not find_spec(package.replace("-", "_")):
        raise DondoError(f"{feature} requires the package {package}. Run `pip install {package}`.")


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with the closest match and a leading space, or "" if none is close."""
    matches = get_close_matches(value, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""
