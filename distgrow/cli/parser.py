"""Builds the parser from the commands' signatures.

A function's positional parameters become positional arguments. Its keyword-only parameters, and the options
of the group that it unpacks, become flags. Its docstring is its help.
"""

import argparse
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import Parameter
from typing import Any, NamedTuple, NoReturn, get_args

from distgrow.cli.commands import COMMANDS, RERANK_COMMANDS
from distgrow.errors import UserError
from distgrow.options.flags import Flag, Option, Switch
from distgrow.options.keywords import declarations, group_of

Command = Callable[..., None]


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are reported like any other mistake."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


class _Argument(NamedTuple):
    """One parameter of a command."""

    keyword: str
    option: Option
    positional: bool = False
    required: bool = False


def parser() -> argparse.ArgumentParser:
    """Its result has the chosen function as `command`, and that function's arguments."""
    main = _Parser(prog="distgrow", description="Train next-item recommenders on large catalogs.")
    subparsers = _add_commands(main, COMMANDS)
    about = "Order short lists with DCDR."
    _add_commands(subparsers.add_parser("rerank", help=about, description=about), RERANK_COMMANDS)
    return main


def _add_commands(
    parent: argparse.ArgumentParser, commands: Mapping[str, Command]
) -> "argparse._SubParsersAction[argparse.ArgumentParser]":
    subparsers = parent.add_subparsers(required=True, metavar="COMMAND")
    for name, command in commands.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        _add_arguments(subparser, _arguments_of(command))
    return subparsers


def _arguments_of(command: Command) -> list[_Argument]:
    arguments = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.kind is Parameter.VAR_KEYWORD:
            continue
        option = get_args(parameter.annotation)[1]
        required = parameter.default is Parameter.empty
        if not required:
            option = replace(option, default=parameter.default)
        positional = parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        arguments.append(_Argument(parameter.name, option, positional, required))
    group = group_of(command)
    if group is not None:
        arguments += [_Argument(each.keyword, each.option) for each in declarations(group)]
    return arguments


def _add_arguments(subparser: argparse.ArgumentParser, arguments: list[_Argument]) -> None:
    # The usage line shows alternatives as such only if they were added one after the other.
    alternatives = [argument for argument in arguments if argument.option.exclusive]
    if alternatives:
        group = subparser.add_mutually_exclusive_group(required=True)
        for argument in alternatives:
            _add_argument(group, argument)

    sections: dict[str | None, argparse._ActionsContainer] = {None: subparser}
    for argument in arguments:
        if argument.option.exclusive:
            continue
        section = argument.option.section
        if section not in sections:
            sections[section] = subparser.add_argument_group(section)
        _add_argument(sections[section], argument)


def _add_argument(container: argparse._ActionsContainer, argument: _Argument) -> None:
    if isinstance(argument.option, Switch):
        _add_switch(container, argument.keyword, argument.option)
    else:
        assert isinstance(argument.option, Flag)
        _add_flag(container, argument, argument.option)


def _add_switch(container: argparse._ActionsContainer, keyword: str, switch: Switch) -> None:
    switches = [switch]
    if switch.opposite is not None:
        switches.append(switch.opposite)
        container = container.add_mutually_exclusive_group()
    for each in switches:
        container.add_argument(
            each.flag_name(keyword),
            dest=keyword,
            action="store_const",
            const=each.value,
            default=switch.default,
            help=each.help,
        )


def _add_flag(container: argparse._ActionsContainer, argument: _Argument, flag: Flag) -> None:
    rules: dict[str, Any] = {
        "metavar": flag.metavar,
        "type": flag.parse,
        "default": flag.default,
        "help": flag.help if flag.default is None else f"{flag.help} (default: {flag.default})",
    }
    if flag.many:
        rules["nargs"] = "+"
    if flag.repeated:
        rules["action"] = "append"
    if not argument.positional:
        name = flag.flag_name(argument.keyword)
        container.add_argument(name, dest=argument.keyword, required=argument.required, **rules)
    elif argument.required:
        container.add_argument(argument.keyword, **rules)
    else:
        container.add_argument(argument.keyword, nargs="?", **rules)
