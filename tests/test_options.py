"""An option's one declaration gives its flag, its keyword and its line in the API reference."""

import inspect
import pydoc
import re

import pytest

import distgrow
from distgrow.cli.commands import COMMANDS, RERANK_COMMANDS
from distgrow.cli.parser import parser
from distgrow.options.keywords import group_of
from tests import api_reference

COLUMNS = "--user-column --item-column --time-column --time-format --separator"
FILTERS = (
    "--min-rating --event-types --rating-column --event-column --drop-repeats --min-user-events "
    "--min-item-events"
)
ITEMS = "--item-table --item-vectors --vector-column"
LOG = f"--out --valid --test --ties --target-types {ITEMS} {COLUMNS} {FILTERS}"
LISTS = f"--history --list-column --position-column --feedback-column --query-column --score-column {COLUMNS}"
TRAINING = "--config --set --workers --address --unfinished"
SPLIT = "--split --split-at --keep-seen --drop-seen"
SWEEP = "--space --trials --time --search --no-pruning"
# Scripts outside the project use these.
PUBLISHED_FLAGS = {
    "demo": "--out",
    "prepare": f"{LOG} --address --json",
    "train": f"{LOG} {TRAINING} {SPLIT} --from",
    "evaluate": (
        f"--unfinished --workers --address --json --test --against --per-user {COLUMNS} --event-column "
        "--rating-column"
    ),
    "recommend": (
        "--all --users --history --items --exclude -k --out --workers --address --rerank --unfinished "
        f"--keep-seen --drop-seen {COLUMNS} --event-column"
    ),
    "similar": "--all --items --item-column --separator -k --out --unfinished",
    "export": "--items --users --unfinished",
    "serve": "--host --port --queue --rerank --unfinished",
    "report": "--out --unfinished",
    "tune": f"{LOG} {TRAINING} {SPLIT} {SWEEP}",
    "plan": "--items --events --users --workers --config --set --json",
    "settings": "",
    "rerank train": f"{LISTS} {TRAINING} --out --from",
    "rerank tune": f"{LISTS} {TRAINING} {SWEEP} --out --from --test",
    "rerank evaluate": f"{LISTS} --unfinished --json",
    "rerank apply": f"{LISTS} --unfinished --out",
}


@pytest.mark.parametrize("name", PUBLISHED_FLAGS)
def test_a_command_has_exactly_its_published_flags(name, capsys):
    with pytest.raises(SystemExit):
        parser().parse_args([*name.split(), "--help"])
    listed = re.findall(r"^  (-[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(listed) == sorted(["-h", *PUBLISHED_FLAGS[name].split()])


def test_flags_reach_their_keywords_parsed():
    line = "tune a b --out x --time 30m --trials 1e2 --no-pruning --drop-seen --set a=1 --set b=2"
    parsed = vars(parser().parse_args(line.split()))
    wanted = {
        "log": ["a", "b"],
        "seconds": 1800,
        "trials": 100,
        "pruning": False,
        "keep_seen": False,
        "assignments": ["a=1", "b=2"],
        "search": "optuna",
        "drop_repeats": None,
    }
    assert {keyword: parsed[keyword] for keyword in wanted} == wanted


def test_each_command_has_a_python_twin_with_the_same_options():
    commands = COMMANDS | {f"{name}_reranker": command for name, command in RERANK_COMMANDS.items()}
    del commands["demo"], commands["settings"]  # they have no options
    for name, command in commands.items():
        assert group_of(getattr(distgrow, name)) is group_of(command), name


def test_signatures_and_help_list_the_keywords():
    parameters = inspect.signature(distgrow.train).parameters
    assert parameters["min_rating"].annotation == float | None
    assert parameters["unfinished"].default is False
    assert "options" not in parameters
    assert "min_rating: keep events rated at least this" in pydoc.render_doc(distgrow.train)
    assert "exclude" in inspect.signature(distgrow.Recommender.recommend).parameters


@pytest.mark.parametrize("error", [distgrow.UserError, TypeError])
def test_a_misspelt_keyword_is_refused_with_the_nearest_one(error):
    with pytest.raises(error, match=r"train\(\) has no keyword 'user_colum'. Did you mean 'user_column'\?"):
        distgrow.train("events.csv", "run", user_colum="visitor")
    with pytest.raises(error, match="Did you mean 'settings'"):
        distgrow.plan(setings={})
    with pytest.raises(error, match="Did you mean 'exclude'"):
        distgrow.Recommender.stream(None, excluded=[1])  # at the call, before any table is asked for


def test_the_api_reference_has_every_public_name_as_the_code_has_it():
    functions = [name for names in api_reference.SECTIONS.values() for name in names]
    assert sorted([*functions, *api_reference.CLASSES, "UserError"]) == sorted(distgrow.__all__)
    assert api_reference.PAGE.read_text() == api_reference.page(), "run `python -m tests.api_reference`"
