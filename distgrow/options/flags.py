"""What a declaration says. An option is an annotation such as `Annotated[float | None, Flag(...)]`."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Option:
    """What flags and switches have in common."""

    help: str
    _: KW_ONLY
    default: object = None
    name: str | None = None  # on the command line, where it is not the keyword with dashes
    section: str | None = None  # of `--help`
    exclusive: bool = False  # a command needs exactly one of its exclusive options

    def flag_name(self, keyword: str) -> str:
        return self.name or "--" + keyword.replace("_", "-")


@dataclass(frozen=True)
class Flag(Option):
    """An option that takes a value."""

    metavar: str
    _: KW_ONLY
    parse: Callable[[str], object] = str
    many: bool = False  # takes one or more values
    repeated: bool = False  # may be given several times


@dataclass(frozen=True)
class Switch(Option):
    """An option that takes no value. Giving it sets the keyword to `value`."""

    _: KW_ONLY
    default: bool | None = False
    value: bool = True
    opposite: "Switch | None" = None  # another switch for the same keyword


def count(text: str) -> int:
    """A whole number, such as 50000000, 50_000_000 or 5e7."""
    problem = ArgumentTypeError(f"{text!r} is not a whole number")
    try:
        number = float(text)
    except ValueError:
        raise problem from None
    if not number.is_integer():
        raise problem
    return int(number)


def duration(text: str) -> float:
    """The seconds in a time such as 90s, 30m or 2h."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text)
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a time such as 90s, 30m or 2h")
    number, unit = match.groups()
    return float(number) * _SECONDS_IN[unit]
