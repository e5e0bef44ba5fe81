"""Each reader gives the clean file's result for a file as a spreadsheet or Windows saves it."""

import re

import pytest

from distgrow import UserError
from distgrow.data.request import ReadRequest
from distgrow.data.vectors import read_vectors
from distgrow.rerank.lists import Lists
from distgrow.rerank.reading import read_lists
from tests.data.logs import sequences


def lists(path):
    found = Lists.of(read_lists(path, True))
    return found.table(found.shown_rows), found.positive.tolist(), found.score.tolist()


READERS = {
    "log": (
        "user,item,rating,ts\n1,007,4.5,2\n1,é b,4.5,1\n1,x,2.5,3\n",
        lambda path: sequences(path, min_rating=4),
    ),
    "ids": ("item_id\n007\né b\n", lambda path: ReadRequest(None).listed_ids(path, "item")),
    "bare ids": ("007\nblue item\né b\n", lambda path: ReadRequest(None).listed_ids(path, "item")),
    "vectors": (
        "item,a,b\n007,0.5,1.25\né b,-0.125,2\n",
        lambda path: repr(read_vectors(path)[1]) + str(read_vectors(path)[0]),
    ),
    "lists": ("list_id,position,item,clicked,score\n1,1,007,true,0.5\n1,2,é b,false,0.25\n", lists),
}
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "unicode text": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).encode(),
    "capitals": lambda text: text.replace("true", "TRUE").replace("false", "FALSE").encode(),
    "empty rows": lambda text: (text + "," * text.split("\n")[0].count(",") + "\n\n \n").encode(),
    "no last break": lambda text: text.rstrip().encode(),
    "padded": lambda text: text.replace(",", " , ").encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("reader", READERS)
def test_a_saved_file_gives_the_clean_files_result(tmp_path, reader, saving):
    text, result = READERS[reader]
    (tmp_path / "clean.csv").write_text(text)
    (tmp_path / "saved.csv").write_bytes(SAVINGS[saving](text))
    assert result(tmp_path / "saved.csv") == result(tmp_path / "clean.csv")


@pytest.mark.parametrize("reader", READERS)
def test_ids_in_an_unknown_code_page_are_refused(tmp_path, reader):
    text, result = READERS[reader]
    (tmp_path / "saved.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(UserError, match="Save the file as CSV UTF-8"):
        result(tmp_path / "saved.csv")


@pytest.mark.parametrize("reader", ["ids", "vectors", "lists"])
def test_a_malformed_line_is_refused_where_nothing_would_count_it(tmp_path, reader):
    text, result = READERS[reader]
    (tmp_path / "saved.csv").write_text(text + "1,2,3,4,5,6,7\n")
    with pytest.raises(UserError, match="line 4 has 7 fields"):
        result(tmp_path / "saved.csv")


def test_a_comma_that_could_mark_thousands_is_asked_about(tmp_path):
    (tmp_path / "vectors.csv").write_text("item;a\nx;1,250\n")
    with pytest.raises(UserError, match="decimals or thousands"):
        read_vectors(tmp_path / "vectors.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [("item;a\nx;0,5\ny;1.250,5\n", "thousands, not '1.250,5'"), ("item,a\n,1\n,2\n", "have no ids")],
)
def test_the_refusal_of_item_vectors_names_the_cause(tmp_path, text, message):
    (tmp_path / "vectors.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_vectors(tmp_path / "vectors.csv")
