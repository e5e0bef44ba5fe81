"""Which of a file's columns hold the user, the item, the time and so on. Each of those is a role."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from distgrow.errors import UserError

# By role: its usual names, `normalized`. A name of an earlier line wins over one of a later line.
USUAL_NAMES = {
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
    "event": (
        "eventtype eventname behaviortype behaviourtype",
        "event action behavior behaviour",
        "actiontype interactiontype",
        "type",
    ),
    "list": ("listid list slateid impressionid requestid",),
    "position": ("position pos rank",),
    "feedback": ("clicked click feedback label", "rating"),
    "query": ("query queryid",),
    "score": ("score",),
    "vector": (),
}
ID_ROLES = ("user", "item", "list", "query")
IF_THERE = "\0"  # in place of a column's name: find it by its usual names, and do without it if there is none
REST = "*"  # in place of a role: all other columns, each of which gets the role `*name`
TIME_OF_DAY = "time of day"  # the role of the second column in `--time-column date,time`
_PANDAS_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")


class UnclearColumn(UserError):
    """No column could play a role, or several could."""


@dataclass(frozen=True)
class Field:
    """A column, or a member of a column of records."""

    path: tuple[str, ...]  # the column's name, and then those of the members that lead to the field
    repeated: bool = False  # whether it lies in a list
    dtype: pa.DataType | None = None  # a text file has no types

    @property
    def name(self) -> str:
        return ".".join(self.path)


@dataclass(frozen=True)
class Precedent:
    """A record of how an earlier log was read. It decides what the user leaves open for a later one."""

    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the names that each role had
    passed_over: Sequence[str] = ()  # the log's other columns
    separator: str | None = None
    time_format: str | None = None


@dataclass(frozen=True)
class Wanted:
    """The roles that a caller wants of a file, and all that is known of how to read it."""

    roles: Mapping[str, str | None]  # each with the name or the position from 1 that the user gave, if any
    separator: str | None = None
    time_format: str | None = None
    precedent: Precedent = Precedent()


def normalized(name: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` are all `userid`."""
    return re.sub(r"[\W_]", "", name.split(":")[0].lower())


def name_by_position(index: int) -> str:
    """The name of a column in a file with no header."""
    return f"column {index + 1}"


def matches(names: Sequence[str], role: str, given: str | None) -> list[int]:
    """The indices of the names that could play a role: the `given` one, or else the best usual ones."""
    if role == REST:
        return []
    if given is None or given == IF_THERE:
        ranked_names: Sequence[str] = USUAL_NAMES[role]
    elif given in names:
        return [index for index, name in enumerate(names) if name == given]
    else:
        ranked_names = [normalized(given)]
    for line in ranked_names:
        found = [index for index, name in enumerate(names) if normalized(name) in line.split()]
        if found:
            return found
    return []


def count_named(names: Sequence[str], wanted: Wanted) -> int:
    """How many of the wanted roles a line would name, were it the header."""
    count = 0
    for role, given in wanted.roles.items():
        given_name = None if given is None or given.isdecimal() else given
        known_names = [given_name, *wanted.precedent.columns.get(role, ())]
        if any(matches(names, role, name) for name in known_names):
            count += 1
    return count


def is_unnamed(role: str, fields: Sequence[Field], wanted: Wanted) -> bool:
    """Whether neither the user nor a precedent names a role's column."""
    return _name_for(role, fields, wanted) is None


def goes_with(other: Field, item: Field) -> bool:
    """Whether a field has a value for each item of a row, or one for them all."""
    if not other.repeated:
        return True
    are_parallel_lists = len(other.path) == len(item.path) == 1
    are_in_one_list = other.path[0] == item.path[0]
    return item.repeated and (are_parallel_lists or are_in_one_list)


def choose(fields: Sequence[Field], wanted: Wanted, source: str) -> dict[str, int]:
    """Each wanted role's index in `fields`. The time, and a role that is wanted `IF_THERE`, may be absent."""
    if len(fields) == len(wanted.roles) == 1:
        return dict.fromkeys(wanted.roles, 0)
    chosen: dict[str, int] = {}
    for role, given in wanted.roles.items():
        if role == REST:
            continue
        name = _name_for(role, fields, wanted)
        if name is not None:
            chosen |= _choose_named(fields, role, name, source)
        elif role == "time" or given == IF_THERE:
            chosen |= _choose_optional(fields, role, chosen, source)
        else:
            chosen[role] = _only(_with_usual_name(fields, role), fields, role, None, source)
            _refuse_passed_over(fields[chosen[role]], role, wanted.precedent, source)
    if len(set(chosen.values())) < len(chosen):
        raise UserError(f"In {source}, the {', '.join(chosen)} columns must all be different columns.")

    if REST in wanted.roles:
        for index, other in enumerate(fields):
            if index not in chosen.values() and not _PANDAS_INDEX.fullmatch(other.name):
                chosen[REST + other.name] = index
    return chosen


def _name_for(role: str, fields: Sequence[Field], wanted: Wanted) -> str | None:
    """The name that the user gave, or else one from the precedent that these fields have too."""
    given = wanted.roles[role]
    if given not in (None, IF_THERE):
        return given
    for name in wanted.precedent.columns.get(role, ()):
        if all(_with_name(fields, role, part) for part in _split_name(name, fields)):
            return name
    return None


def _choose_named(fields: Sequence[Field], role: str, name: str, source: str) -> dict[str, int]:
    names = _split_name(name, fields) if role == "time" else [name]
    indices = [_only(_with_name(fields, role, part), fields, role, part, source) for part in names]
    if len(indices) == 2:
        return {role: indices[0], TIME_OF_DAY: indices[1]}
    return {role: indices[0]}


def _choose_optional(
    fields: Sequence[Field], role: str, chosen: Mapping[str, int], source: str
) -> dict[str, int]:
    item = fields[chosen["item"]]
    free = [
        index for index, each in enumerate(fields) if index not in chosen.values() and goes_with(each, item)
    ]
    if role == "event":
        free = [index for index in free if fields[index].dtype != pa.null()]
    found = [free[among] for among in _with_usual_name([fields[index] for index in free], role)]
    if not found:
        return {}
    if role == "event":  # nobody has asked for types, so a second column of them is no reason to stop
        return {role: found[0]}
    return {role: _only(found, fields, role, None, source)}


def _split_name(name: str, fields: Sequence[Field]) -> list[str]:
    """`date,time` names two columns, unless one has that very name."""
    if any(each.name == name for each in fields):
        return [name]
    return name.split(",", 1)


def _with_name(fields: Sequence[Field], role: str, given: str) -> list[int]:
    """By a name or a position. A record's name stands for its member with a usual name."""
    names = [each.name for each in fields]
    if given.isdecimal() and given not in names:
        position = int(given)
        return [position - 1] if 1 <= position <= len(names) else []
    members = [each.path[-1] if each.name.startswith(f"{given}.") else "" for each in fields]
    return matches(names, role, given) or matches(members, role, None)


def _with_usual_name(fields: Sequence[Field], role: str) -> list[int]:
    full_names = [each.name for each in fields]
    member_names = [each.path[-1] for each in fields]
    return matches(full_names, role, None) or matches(member_names, role, None)


def _only(found: list[int], fields: Sequence[Field], role: str, given: str | None, source: str) -> int:
    """The one index that was found. None, or several, are the user's to resolve."""
    if len(found) == 1:
        return found[0]
    if found:
        listed = " and ".join(repr(fields[index].name) for index in found)
        raise UnclearColumn(f"In {source}, {listed} could each be the {role}. Choose with --{role}-column.")
    missing = f"no {role} column" if given is None else f"no column {given!r}"
    listed = ", ".join(repr(each.name[:40]) for each in fields[:30])
    advice = f"Give --{role}-column a name, or a position from 1 if there is no header."
    is_narrow_text = 0 < len(fields) < 3 and fields[0].dtype is None
    if is_narrow_text:
        advice += " If the columns are split wrongly, give --separator."
    raise UnclearColumn(f"{source} has {missing}; its columns are {listed}. {advice}")


def _refuse_passed_over(chosen: Field, role: str, precedent: Precedent, source: str) -> None:
    """A column that the earlier log had too, but not in this role, likely holds other ids."""
    if chosen.name in precedent.passed_over and role in precedent.columns:
        raise UserError(
            f"The run's {role} column is {precedent.columns[role][0]!r}, which {source} lacks. "
            f"If {chosen.name!r} has the same values, choose it with --{role}-column."
        )
