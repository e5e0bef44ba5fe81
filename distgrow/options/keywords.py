"""From a group of options to the keywords of a function that takes `**options: Unpack[Group]`."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from inspect import Parameter
from typing import NamedTuple, ParamSpec, TypeVar, cast, get_args

from distgrow.errors import UserError
from distgrow.options.flags import Option

Group = TypeVar("Group", bound=Mapping[str, object])
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class UnknownKeyword(UserError, TypeError):
    """A keyword that a function does not have. It is a `TypeError` too, as Python's own is."""


class Declaration(NamedTuple):
    """One field of a group."""

    keyword: str
    annotation: object  # the type alone
    option: Option


def declarations(group: type) -> list[Declaration]:
    """The fields of a group, with the inherited ones first."""
    return [Declaration(keyword, *get_args(field)) for keyword, field in group.__annotations__.items()]


def group_of(function: Callable[..., object]) -> type | None:
    """The group that a function unpacks, if it has one."""
    for parameter in inspect.signature(inspect.unwrap(function)).parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD:
            group: type = get_args(parameter.annotation)[0]
            return group
    return None


def select(group: type[Group], options: Mapping[str, object]) -> Group:
    """Those of the options that belong to a smaller group."""
    selected = {keyword: value for keyword, value in options.items() if keyword in group.__annotations__}
    return cast(Group, selected)


def check_keywords(function_name: str, given: Iterable[str], known: Collection[str]) -> None:
    for keyword in given:
        if keyword not in known:
            (nearest,) = difflib.get_close_matches(keyword, known, n=1, cutoff=0)
            raise UnknownKeyword(f"{function_name}() has no keyword {keyword!r}. Did you mean {nearest!r}?")


def declared_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make the options of a function's group behave as keywords of its own.

    The function gets every option, with defaults for those that were not given. `inspect.signature` and
    `help` list them, and any other keyword is refused.
    """
    group = group_of(function)
    declared = declarations(group) if group else []
    signature = _expanded_signature(function, declared)
    known = signature.parameters.keys() - {"self"}
    defaults = {each.keyword: each.option.default for each in declared}

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        check_keywords(function.__name__, keywords, known)
        for keyword, default in defaults.items():
            keywords.setdefault(keyword, default)
        return function(*arguments, **keywords)

    call.__signature__ = signature  # type: ignore[attr-defined]
    if declared:
        lines = [f"    {each.keyword}: {each.option.help}" for each in declared]
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])
    return call


def _expanded_signature(function: Callable[..., object], declared: list[Declaration]) -> inspect.Signature:
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.kind is not Parameter.VAR_KEYWORD]
    for keyword, annotation, option in declared:
        parameters.append(
            Parameter(keyword, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)
        )
    return signature.replace(parameters=parameters)
