"""Which of a file's columns hold the user, the item and the time."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from distgrow.errors import UserError

# In each role, a name of an earlier line wins over one of a later line.
USUAL = {
    "user": (
        "user userid uid customer customerid visitor visitorid reviewer reviewerid session sessionid",
        "clientid memberid accountid",
        "userpseudoid",
    ),
    "item": (
        "item itemid iid product productid movie movieid article articleid asin sku stockcode",
        "trackid songid videoid bookid contentid",
        "parentasin aid",
        "items itemids",
    ),
    "time": (
        "timestamp ts datetime eventtime unixtime unixreviewtime",
        "time createdat",
        "date eventdate invoicedate",
        "eventtimestamp timestampms timems timestamps",
        "tdat orderdate transactiondate purchasedate",
    ),
    "rating": ("rating overall stars", "score"),
    "event": ("eventtype eventname behaviortype behaviourtype", "event action behavior behaviour", "type"),
    "list": ("listid list slateid impressionid requestid",),
    "position": ("position pos rank",),
    "feedback": ("clicked click feedback label", "rating"),
    "query": ("query queryid",),
    "score": ("score",),
    "vector": (),
}
ID_ROLES = ("user", "item", "list", "query")
IF_THERE = "\0"  # in place of a name: by its usual names, and it may be absent, as an unnamed time may
REST = "*"  # stands for all other columns, each of which gets the role `*name`
CLOCK = "time of day"  # the role of the second column in `--time-column date,time`
_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")  # as pandas writes its row numbers


@dataclass(frozen=True)
class Field:
    """A column, or a member of a column of records."""

    path: tuple[str, ...]
    repeated: bool = False  # whether it lies in a list
    kind: pa.DataType | None = None  # a text file has no types

    @property
    def name(self) -> str:
        return ".".join(self.path)


@dataclass(frozen=True)
class Precedent:
    """How an earlier log was read. It decides what the user leaves open for a later one."""

    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the names that each role had
    passed_over: Sequence[str] = ()  # the log's other columns
    separator: str | None = None
    time_format: str | None = None


@dataclass(frozen=True)
class Wanted:
    """What a caller wants of a file."""

    roles: Mapping[str, str | None]  # each with the name or the position from 1 that the user gave, if any
    separator: str | None = None
    time_format: str | None = None
    precedent: Precedent = Precedent()


def plain(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are all `userid`."""
    return re.sub(r"[\W_]", "", name.split(":")[0].lower())


def numbered(place: int) -> str:
    """The name of a column in a file with no header."""
    return f"column {place + 1}"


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


def count_named(names: Sequence[str], wanted: Wanted) -> int:
    """How many of the wanted roles a line would name, were it the header."""
    count = 0
    for role, given in wanted.roles.items():
        known = [
            None if given is None or given.isdecimal() else given,
            *wanted.precedent.columns.get(role, ()),
        ]
        count += any(matches(names, role, name) for name in known)
    return count


def is_open(role: str, fields: Sequence[Field], wanted: Wanted) -> bool:
    """Whether neither the user nor a precedent names a role's column."""
    return wanted.roles[role] in (None, IF_THERE) and _as_before(role, fields, wanted.precedent) is None


def goes_with(other: Field, item: Field) -> bool:
    """Whether a field has a value for each item, or one for them all."""
    side_by_side = len(other.path) == len(item.path) == 1
    return not other.repeated or (item.repeated and (side_by_side or other.path[0] == item.path[0]))


def choose(fields: Sequence[Field], wanted: Wanted, source: str) -> dict[str, int]:
    """Each role's field."""
    if len(fields) == len(wanted.roles) == 1:
        return dict.fromkeys(wanted.roles, 0)
    places: dict[str, int] = {}
    for role, given in wanted.roles.items():
        if role == REST:
            continue
        name = _as_before(role, fields, wanted.precedent) if given in (None, IF_THERE) else given
        if name is not None:
            names = _parts(name, fields) if role == "time" else [name]
            for each, part in zip((role, CLOCK), names, strict=False):
                places[each] = _only(_named(fields, role, part), fields, role, part, source)
        elif role != "time" and given is None:
            places[role] = _only(_usual(fields, role), fields, role, None, source)
            _refuse_passed_over(fields[places[role]], role, wanted.precedent, source)
        elif found := _optional(fields, role, places):
            # Types only tell duplicates apart here, and any of two columns will do for that.
            places[role] = _only(found[:1] if role == "event" else found, fields, role, None, source)
    if len(set(places.values())) < len(places):
        raise UserError(f"In {source}, the {', '.join(places)} columns must all be different columns.")
    if REST in wanted.roles:
        for place, other in enumerate(fields):
            if place not in places.values() and not _INDEX.fullmatch(other.name):
                places[REST + other.name] = place
    return places


def _parts(name: str, fields: Sequence[Field]) -> list[str]:
    return [name] if any(each.name == name for each in fields) else name.split(",", 1)


def _as_before(role: str, fields: Sequence[Field], precedent: Precedent) -> str | None:
    for name in precedent.columns.get(role, ()):
        if all(_named(fields, role, part) for part in _parts(name, fields)):
            return name
    return None


def _named(fields: Sequence[Field], role: str, given: str) -> list[int]:
    """A record's name stands for its member with a usual name."""
    names = [each.name for each in fields]
    if given.isdecimal() and given not in names:
        return [int(given) - 1] if 1 <= int(given) <= len(names) else []
    members = [each.path[-1] if each.name.startswith(f"{given}.") else "" for each in fields]
    return matches(names, role, given) or matches(members, role, None)


def _usual(fields: Sequence[Field], role: str) -> list[int]:
    whole_names = [each.name for each in fields]
    return matches(whole_names, role, None) or matches([each.path[-1] for each in fields], role, None)


def _optional(fields: Sequence[Field], role: str, places: Mapping[str, int]) -> list[int]:
    item = fields[places["item"]]
    free = [at for at, each in enumerate(fields) if at not in places.values() and goes_with(each, item)]
    if role == "event":
        free = [at for at in free if fields[at].kind != pa.null()]
    return [free[at] for at in _usual([fields[at] for at in free], role)]


def _only(found: list[int], fields: Sequence[Field], role: str, given: str | None, source: str) -> int:
    if len(found) > 1:
        both = " and ".join(repr(fields[place].name) for place in found)
        raise UserError(f"In {source}, {both} could each be the {role}. Choose with --{role}-column.")
    if found:
        return found[0]
    missing = f"no {role} column" if given is None else f"no column {given!r}"
    listed = ", ".join(repr(each.name[:40]) for each in fields[:30])
    advice = f"Give --{role}-column a name, or a position from 1 if there is no header."
    if 0 < len(fields) < 3 and fields[0].kind is None:
        advice += " If the columns are split wrongly, give --separator."
    raise UserError(f"{source} has {missing}; its columns are {listed}. {advice}")


def _refuse_passed_over(chosen: Field, role: str, precedent: Precedent, source: str) -> None:
    if chosen.name in precedent.passed_over and role in precedent.columns:
        raise UserError(
            f"The run's {role} column is {precedent.columns[role][0]!r}, which {source} lacks. "
            f"If {chosen.name!r} has the same values, choose it with --{role}-column."
        )
