"""Which of a file's columns hold the user, the item and the time."""

import re
from collections.abc import Mapping, Sequence

from distgrow.errors import UserError

# In each role, a name of an earlier line wins over one of a later line.
USUAL = {
    "user": (
        "user userid uid customer customerid visitor visitorid reviewer reviewerid session sessionid",
        "clientid memberid accountid",
    ),
    "item": (
        "item itemid iid product productid movie movieid article articleid asin sku stockcode",
        "trackid songid videoid bookid contentid",
    ),
    "time": (
        "timestamp ts datetime eventtime unixtime unixreviewtime",
        "time createdat",
        "date eventdate invoicedate",
    ),
    "rating": ("rating overall stars", "score"),
    "event": ("eventtype eventname behaviortype behaviourtype", "event action behavior behaviour", "type"),
    "list": ("listid list slateid impressionid requestid",),
    "position": ("position pos rank",),
    "feedback": ("clicked click feedback label", "rating"),
    "query": ("query queryid",),
    "score": ("score",),
}
IF_THERE = "\0"  # in place of a name: by its usual names, and it may be absent, as an unnamed time may
REST = "*"  # stands for all other columns, each of which gets the role `*name`
_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")  # as pandas writes its row numbers

# The roles that a caller wants, each with the name or 1-based position that the user gave, if any.
Wanted = Mapping[str, str | None]


def plain(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are all `userid`."""
    return re.sub(r"[\W_]", "", name.split(":")[0].lower())


def matches(names: Sequence[str], role: str, given: str | None) -> list[int]:
    """The columns that could play a role, by name."""
    if role == REST:
        return []
    given = None if given == IF_THERE else given
    if given in names:
        return [place for place, name in enumerate(names) if name == given]
    for line in USUAL[role] if given is None else (plain(given),):
        if found := [place for place, name in enumerate(names) if plain(name) in line.split()]:
            return found
    return []


def by_position(given: str | None) -> bool:
    return given is not None and given.isdecimal()


def choose(names: Sequence[str], wanted: Wanted, source: str) -> dict[str, int]:
    """Each role's column."""
    if len(names) == len(wanted) == 1:
        return dict.fromkeys(wanted, 0)
    places = {}
    for role, given in wanted.items():
        found = matches(names, role, given)
        if given is not None and by_position(given) and given not in names:
            found = [int(given) - 1] if 1 <= int(given) <= len(names) else []
        if len(found) > 1:
            both = " and ".join(repr(names[place]) for place in found)
            raise UserError(f"In {source}, {both} could each be the {role}. Choose with --{role}-column.")
        if found:
            places[role] = found[0]
        elif given != IF_THERE and (given is not None or role not in ("time", REST)):
            missing = f"no {role} column" if given is None else f"no column {given!r}"
            listed = ", ".join(repr(name[:40]) for name in names[:30])
            raise UserError(
                f"{source} has {missing}; its columns are {listed}. "
                f"Give --{role}-column a name, or a position from 1 if there is no header."
            )
    if len(set(places.values())) < len(places):
        raise UserError(f"In {source}, the {', '.join(places)} columns must all be different columns.")
    if REST in wanted:
        others = (
            place
            for place, name in enumerate(names)
            if place not in places.values() and not _INDEX.fullmatch(name)
        )
        places |= {REST + names[place]: place for place in others}
    return places


def noted(names: Sequence[str], places: Mapping[str, int]) -> dict[str, str]:
    """A table's metadata: the name of each role's column."""
    return {role: names[place] for role, place in places.items()}
