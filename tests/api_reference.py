"""Writes docs/api.md from the real signatures and docstrings:  python -m tests.api_reference"""

import inspect
import re
from inspect import Parameter
from pathlib import Path
from typing import get_args

import distgrow
from distgrow.options.commands import Workers
from distgrow.options.flags import Switch
from distgrow.options.keywords import declarations, group_of
from distgrow.options.reading import Column, ColumnOptions, FileName, Ids, ListOptions, Log, ReadOptions
from distgrow.storage.files import PathOrUri
from distgrow.training.callbacks import Callback

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MARK = "<!-- All that follows is written by `python -m tests.api_reference`. -->\n"
LINE_WIDTH = 110

SECTIONS = {
    "Data": ["prepare", "plan"],
    "Training": ["train", "fit", "tune"],
    "Using a run": ["load", "evaluate", "report", "recommend", "similar", "export", "serve"],
    "Reranking": ["train_reranker", "fit_reranker", "tune_reranker", "evaluate_reranker", "apply_reranker"],
}
CLASSES = ["Recommender", "Reranker"]
# Groups that many functions have get a table of their own. The first that fits is used.
SHARED_GROUPS = {"reading a log": ReadOptions, "reading lists": ListOptions, "columns": ColumnOptions}
# The page's introduction explains these. A wider one comes before those that it contains.
TYPE_NAMES = [
    ("Log", Log),
    ("Ids", Ids),
    ("Path", PathOrUri),
    ("Path", FileName),
    ("Workers", Workers),
    ("Column", Column),
]


def type_name(annotation):
    if isinstance(annotation, str):
        return annotation
    is_union = "Union" in type(annotation).__name__
    members = list(get_args(annotation)) if is_union else [annotation]
    names = []
    for name, alias in TYPE_NAMES:
        if all(member in members for member in get_args(alias)):
            names.append(name)
            members = [member for member in members if member not in get_args(alias)]
    for member in members:
        text = "None" if member is type(None) else inspect.formatannotation(member)
        text = text.replace(inspect.formatannotation(Callback), "Callback")
        names.append(_without_modules(text))
    return " | ".join(names)


def _without_modules(text):
    """`collections.abc.Mapping` becomes `Mapping`, and a union of paths `Path`."""
    text = text.replace(inspect.formatannotation(PathOrUri), "Path")
    return re.sub(r"\b(?:\w+\.)+(\w+)", r"\1", text)


def signature_block(name, function):
    signature = inspect.signature(inspect.unwrap(function))
    parts = []
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is Parameter.VAR_KEYWORD:
            parts.append("**keywords")
            continue
        if parameter.kind is Parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is Parameter.empty else f" = {parameter.default!r}"
        parts.append(f"{parameter.name}: {type_name(parameter.annotation)}{default}")
    result = type_name(signature.return_annotation)
    text = f"{name}({', '.join(parts)}) -> {result}"
    if len(text) > LINE_WIDTH:
        lines = "".join(f"    {part},\n" for part in parts)
        text = f"{name}(\n{lines}) -> {result}"
    return f"```\n{text}\n```"


def keyword_table(declared):
    rows = ["| Keyword | Type | Default | Flag | Meaning |", "|---|---|---|---|---|"]
    for keyword, annotation, option in declared:
        flags = f"`{option.flag_name(keyword)}`"
        meaning = option.help
        if isinstance(option, Switch) and not option.value:
            meaning = f"False: {meaning}"
        if isinstance(option, Switch) and option.opposite:
            flags += f", `{option.opposite.flag_name(keyword)}`"
            meaning = f"True: {meaning}. False: {option.opposite.help}"
        type_text = type_name(annotation).removesuffix(" | None").replace("|", "\\|")
        rows.append(f"| `{keyword}` | `{type_text}` | `{option.default!r}` | {flags} | {meaning} |")
    return "\n".join(rows)


def keyword_blocks(name, function, first_with_group):
    """`first_with_group` has the function under which each group was listed already."""
    group = group_of(function)
    if group is None:
        return []
    declared = declarations(group)
    if group in first_with_group and len(declared) > 1:
        return [f"Its keywords are those of `{first_with_group[group]}`."]
    first_with_group[group] = name
    for title, shared_group in SHARED_GROUPS.items():
        shared = declarations(shared_group)
        if all(each in declared for each in shared):
            link = f"the [keywords for {title}](#keywords-for-{title.replace(' ', '-')})"
            own = [each for each in declared if each not in shared]
            return [f"It takes {link}, and these:", keyword_table(own)] if own else [f"It takes {link}."]
    return [keyword_table(declared)]


def function_blocks(name, function, first_with_group):
    return [
        f"### `{name}`",
        signature_block(name, function),
        inspect.getdoc(inspect.unwrap(function)),
        *keyword_blocks(name, function, first_with_group),
    ]


def class_blocks(name, first_with_group):
    documented_class = getattr(distgrow, name)
    members = {key: member for key, member in vars(documented_class).items() if not key.startswith("_")}
    rows = ["| Attribute | Meaning |", "|---|---|"]
    methods = []
    for key, member in members.items():
        if isinstance(member, property):
            rows.append(f"| `{key}` | {inspect.getdoc(member)} |")
        else:
            methods += function_blocks(f"{name}.{key}", member, first_with_group)
    return [f"## `{name}`", inspect.getdoc(documented_class), "\n".join(rows), *methods]


def reference():
    blocks = []
    first_with_group = {}
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += function_blocks(name, getattr(distgrow, name), first_with_group)
    for name in CLASSES:
        blocks += class_blocks(name, first_with_group)
    for title, group in SHARED_GROUPS.items():
        blocks += [f"## Keywords for {title}", inspect.getdoc(group), keyword_table(declarations(group))]
    return "\n\n".join(blocks) + "\n"


def page():
    """The page's own introduction, and the reference as the code has it now."""
    introduction = PAGE.read_text().partition(MARK)[0]
    return f"{introduction}{MARK}\n{reference()}"


if __name__ == "__main__":
    PAGE.write_text(page())
