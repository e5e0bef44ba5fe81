"""Every line of a text file is an event, or is counted with its reason."""

import contextlib
import csv
import io
import json
import random

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.data.formats import lines
from distgrow.data.formats.text import DUCKDB_CONFIG
from tests.data.logs import read, sequences

HEADER = ["user_id", "title", "item_id", "ts"]
POSITIONS = {"user_column": 1, "item_column": 2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def save(content, name="log.csv"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


@pytest.fixture(scope="module", autouse=True)
def one_database():
    """Starting DuckDB takes longer than parsing these small files, so they share one database."""
    with duckdb.connect(config=DUCKDB_CONFIG) as database, pytest.MonkeyPatch.context() as patch:
        patch.setattr(duckdb, "connect", lambda config: database.cursor())
        yield


@contextlib.contextmanager
def blocks_of(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "FIRST_BLOCK_BYTES", max(size, 30))
        patch.setattr(lines, "BLOCK_BYTES", size)
        yield


def unquoted(titles, separator=","):
    rows = [HEADER, *([str(n % 3), title, str(n), str(n)] for n, title in enumerate(titles))]
    return "".join(separator.join(row) + "\n" for row in rows)


def items(data):
    return data.item_ids.to_pylist()


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize(
    "odd",
    [
        {0: '"Weird Al'},
        {2999: '"Weird Al'},
        {5: '"Weird Al', 2000: '"Other'},
        {5: '"Weird Al', 6: '12"'},  # valid CSV, but for the rows that it would swallow
        {5: '"Weird Al', 2000: '12"'},
        {5: '"Weird" Al', 9: ' "spaced', 11: '"', 12: '""x'},
        {5: '"a, b;\tc"', 1000: '"Weird Al', 2000: '"two\nlines"'},
    ],
    ids=str,
)
def test_a_stray_quote_swallows_no_row(saved, separator, odd):
    data = read(saved(unquoted([odd.get(n, "title") for n in range(3000)], separator)))
    assert items(data) == list(range(3000)) and data.dropped == 0


def test_an_id_keeps_its_stray_quote(saved):
    assert sequences(saved('user,item\n1,"a\n1,a\n1,"a" b\n1,"c"\n')) == {1: ['"a', "a", '"a" b', "c"]}


def test_prose_with_as_many_commas_as_a_row_stays_one_value(saved):
    text = 'user,item,review\n1,7,"Hello\nDear Sir, thank you, and goodbye"\n2,8,fine\n'
    assert sequences(saved(text)) == {1: [7], 2: [8]}


@settings(max_examples=60)
@given(
    titles=st.lists(st.text("ab \",;\t\n\r'\\#é", max_size=9), min_size=1, max_size=12),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    block=st.integers(1, 200),
)
def test_whatever_a_csv_writer_writes_is_read_whole(saved, titles, separator, quoting, block):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([HEADER, *([n % 3, title, n, n] for n, title in enumerate(titles))])
    with blocks_of(block):
        data = read(saved(text.getvalue()))
    assert items(data) == list(range(len(titles))) and data.dropped == 0


@settings(max_examples=60)
@given(
    titles=st.lists(st.text("a \"'\\", max_size=5), min_size=1, max_size=20),
    ragged=st.sets(st.integers(0, 19), max_size=2),
    block=st.integers(1, 400),
)
def test_unquoted_titles_lose_no_line_uncounted(saved, titles, ragged, block):
    titles = ["plain"] * 3 + [f"{title},more" if n in ragged else title for n, title in enumerate(titles)]
    with blocks_of(block):
        data = read(saved(unquoted(titles)))
    assert len(data.item) + data.dropped == len(titles)
    assert set(items(data)) >= {n for n, title in enumerate(titles) if "," not in title}


def test_each_dropped_line_has_its_reason(command, saved, tmp_path):
    rows = "".join(f"{n},{n},{n}\n" for n in range(50))
    text = f"Report\nuser,item,ts\n{rows}1,2\n\n1,2,3,4\n,5,6\nuser,item,ts\n{rows.replace(',', ',1')}"
    status, out, said = command("prepare", saved(text), "--out", tmp_path / "data", "--json")
    found = json.loads(out)
    assert (status, found["events"], found["dropped_rows"]) == (0, 100, 4)
    assert found["dropped"] == {"malformed": 2, "repeated header": 1, "no user or no item": 1}
    assert "line 53 has 2 fields and not 3: '1,2'" in said


def test_a_file_that_is_malformed_throughout_is_refused(saved):
    with pytest.raises(UserError, match="malformed: 30 of 100"):
        read(saved(unquoted(["a,b"] * 30 + ["a"] * 70)))


def test_a_wide_line_hides_no_line_before_it_in_a_file_without_a_header(saved):
    data = read(saved("1,1\n1,2\n1,3,9\n" + "2,4\n" * 30), **POSITIONS)
    assert (items(data), data.dropped) == ([1, 2, 4], 1)


def test_a_row_above_the_header_is_counted(saved):
    assert read(saved("1,1\nuser,item\n1,2\n1,3\n")).dropped == 1


def test_a_header_of_unusual_names_is_no_event(saved):
    assert sequences(saved("who,what\n1,7\n1,8\n"), **POSITIONS) == {1: [7, 8]}
    with pytest.raises(UserError, match="its columns are 'who', 'what'"):
        read(saved("who,what\na,b\n"))


def test_spaces_and_other_separators(saved):
    assert sequences(saved("1 7\n1 8\n"), **POSITIONS) == {1: [7, 8]}
    assert sequences(saved("user item\n1 7\n1 8\n")) == {1: [7, 8]}
    for separator in ("^", "~~", "¦"):
        path = saved(f"user{separator}item\n1{separator}a,b\n")
        assert sequences(path, separator=separator) == {1: ["a,b"]}
        with pytest.raises(UserError, match="--separator"):
            read(path)
    assert sequences(saved("1\ta,b\n"), separator="tab", **POSITIONS) == {1: ["a,b"]}
    with pytest.raises(UserError, match="--separator takes"):
        read(saved("a"), separator='"')


@pytest.mark.parametrize("options", [{}, POSITIONS])
def test_a_user_and_their_items_on_each_line_is_refused_by_name(saved, options):
    text = "".join(" ".join(map(str, range(user, 2 * user + 3))) + "\n" for user in range(9))
    with pytest.raises(UserError, match="a user and all their items on each line"):
        read(saved(text), **options)


def test_a_json_line_that_was_cut_short_is_counted(saved):
    rows = [json.dumps({"user": 1, "item": n}) for n in range(9)]
    data = read(saved("\n".join([*rows[:4], rows[4][:9], *rows[5:]]), "log.jsonl"))
    assert (items(data), data.notes["dropped"]) == ([0, 1, 2, 3, 5, 6, 7, 8], {"malformed": 1})


SEEDS = [
    b'user,item,date,time,event\n1,"a",31/01/2024,6:30 PM,view\n2,b,2024-02-01,10:00:00,buy\n',
    b"user;item;ts\n1;7;1700000000.5\n2;8;1700000001\n3;9;2 Feb 2024\n",
    b'{"user": 1, "events": [{"item": 2, "ts": 3.5}, {"item": "x", "ts": 4}]}\n{"user": 2, "events": []}\n',
]


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_damaged_text_is_read_or_refused_and_never_crashes(saved, seed):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(80):
        content = bytearray(SEEDS[seed])
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            garbage = rng.choices(b'",;\n\r {}[]:/.-019e\xff\0', k=rng.randint(0, 2))
            content[start : start + rng.randint(0, 12)] = garbage
        try:
            outcomes.add(len(read(saved(bytes(content))).item) > 0)
        except UserError:
            outcomes.add(False)
    assert outcomes == {True, False}
