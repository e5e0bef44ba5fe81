"""An item table, as a shop exports it, becomes tokens, descriptions and names."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import distgrow
from distgrow import UserError
from distgrow.data import prepared
from distgrow.data.item_table import tokens, values
from distgrow.data.prepared import ATTRIBUTE_SLOTS
from distgrow.data.preparing import Executor, ReadRequest
from distgrow.data.updating import updated
from tests.data.logs import by_user, read

ITEMS = 60
ID = np.arange(ITEMS)
LOG = pd.DataFrame({"user": ID[:40] // 4, "item": ID[:40], "ts": ID[:40]})
LATER = pd.DataFrame({"user": [1, 2], "item": [3, 70], "ts": 50})
TAGS = [[f"tag {item % 4}", f"label {item % 7}"] for item in ID]
SHOP = pd.DataFrame(
    {
        "product_id": ID,
        "Title": [f"{('Red', 'Blue', 'Green')[item % 3]} mug, model {item}" for item in ID],
        "brand": [None if item == 5 else f"Brand {item % 5}" for item in ID],
        "tags": ["|".join(tags) for tags in TAGS],
        "price": ID * 1.5 + 0.25,
        "manufacturer_id": ID % 6 * 100,
        "url": [f"https://shop.example/{item}" for item in ID],
        "ean": ID + 4_000_000_000_000,
        "currency": "EUR",
        "remarks": None,
    }
)


def described(table, **options):
    return read(LOG, item_table=table, **options)


def with_column(cells, name="x"):
    return described(pa.table({"item": ID, name: cells}))


def tokens_by_item(data):
    return dict(zip(data.item_ids.to_pylist(), map(set, data.items["tokens"].to_pylist()), strict=True))


def kinds_of(data):
    table = data.summary()["item_table"]
    return table["columns"] | table["ignored"]


def update(old, table=None, log=LATER):
    return updated(old, ReadRequest(log, item_table=table), Executor())


def test_each_column_is_taken_for_what_it_holds():
    assert kinds_of(described(SHOP)) == {
        "title": "text",
        "brand": "category",
        "tags": "list",
        "price": "number",
        "manufacturer_id": "category",
        "url": "links",
        "ean": "all distinct",
        "currency": "constant",
        "remarks": "blank",
    }


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("year", 1990 + ID // 2, "number"),
        ("price_paid", ID, "number"),
        ("department", ID % 4, "category"),
        ("categoryId", np.where(ID % 9, ID % 4, np.nan), "category"),
        ("organic", ID % 2 == 0, "category"),
        ("released", pa.array(ID * 30, pa.int32()).cast(pa.date32()), "number"),
        ("added", [f"{item % 28 + 1}/3/{1990 + item // 2}" for item in ID], "number"),
        ("added", [f"Jan {item % 28 + 1}, {1990 + item // 2} 9:30" for item in ID], "number"),
        ("added", [f"{1990 + item // 2}/3/{item % 28 + 1} 09:30" for item in ID], "number"),
        ("currency", ["EUR", "eur"] * 30, "constant"),
        ("Bezeichnung", SHOP.Title, "text"),
        ("body", [f"<p>Fine mug {item}</p><p>Holds {item % 3} litres</p>" for item in ID], "text"),
        ("path", [f"home/room {item % 2}/shelf {item % 10}" for item in ID], "list"),
        (
            "embedding",
            list(np.random.default_rng(0).random((ITEMS, 8))),
            "vectors, which --item-vectors takes",
        ),
        ("image", [b"\xff\xd8" + bytes([item]) for item in ID], "blank"),
    ],
)
def test_a_column_is_known_by_its_name_and_its_values(name, cells, kind):
    assert kinds_of(with_column(cells, name)) == {name.lower(): kind}


def test_the_tables_items_join_the_catalog_and_keep_their_names(tmp_path):
    described(SHOP[2:]).save(tmp_path / "data")
    data = prepared.load(tmp_path / "data")
    assert by_user(data) == by_user(read(LOG)) and data.item_ids.to_pylist() == ID.tolist()
    assert data.is_described.tolist() == (ID >= 2).tolist()
    assert data.items["name"].to_pylist() == [None, None, *SHOP.Title[2:]]
    assert data.items["tokens"].null_count == 0 and not data.content[:2].any()
    assert np.linalg.norm(data.content[2:].astype(float), axis=1) == pytest.approx(1, abs=1e-2)
    assert data.notes["table"].items() >= {"items": 58, "in_log": 38, "missing": 2}.items()


def test_without_a_title_the_most_telling_columns_name_an_item():
    names = described(SHOP.drop(columns=["Title"]).assign(tags=TAGS)).items["name"].to_pylist()
    assert names[1] == "tag 1, label 1 · Brand 1" and names[5] == "tag 1, label 5"
    assert "name" not in described(SHOP[["product_id", "price", "manufacturer_id"]]).items.column_names


@pytest.mark.parametrize("header", ["item_id\n", "id\n", ""])
def test_a_table_of_ids_alone_only_adds_items(tmp_path, header):
    (tmp_path / "ids.csv").write_text(header + "\n".join(map(str, ID)))
    data = described(tmp_path / "ids.csv")
    assert data.items.column_names == ["id", "in_table"] and data.item_ids.to_pylist() == ID.tolist()
    assert data.attributes is None and data.content is None


def test_every_format_gives_the_same_data(tmp_path):
    SHOP.to_parquet(tmp_path / "items.parquet")
    SHOP.to_csv(tmp_path / "items.csv")
    SHOP.to_csv(tmp_path / "excel.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    SHOP.to_json(tmp_path / "items.jsonl", orient="records", lines=True)
    assert {described(path).fingerprint for path in tmp_path.iterdir()} == {described(SHOP).fingerprint}


def test_a_file_with_no_header_has_the_ids_first(tmp_path):
    lines = [f"{row.product_id}::{row.Title}::{row.tags}\n" for row in SHOP.itertuples()]
    (tmp_path / "movies.dat").write_text("".join(lines))
    assert kinds_of(described(tmp_path / "movies.dat")) == {"column 2": "text", "column 3": "list"}


@pytest.mark.parametrize(
    "write",
    [
        *(separator.join for separator in ("|", " > ", ", ", ";", "/")),
        json.dumps,
        str,
        lambda tags: str(np.array(tags)),
        lambda tags: "{" + ",".join(f'"{tag}"' for tag in tags) + "}",
        lambda tags: [tags[:1], tags[1:], [None]],
        lambda tags: [tag.upper() for tag in tags * 2],
    ],
)
def test_a_list_gives_the_same_tokens_however_it_is_written(write):
    assert tokens_by_item(with_column([write(tags) for tags in TAGS])) == tokens_by_item(with_column(TAGS))


def test_each_member_of_a_list_of_records_is_a_column():
    records = [[{"kind": f"k{item % 2}", "tag": tag} for tag in TAGS[item]] for item in ID]
    assert tokens_by_item(with_column(records)).keys() == set(ID)
    assert kinds_of(with_column(records)) == {"x.kind": "list", "x.tag": "list"}


def test_several_rows_of_an_item_give_it_all_their_values():
    rows = pd.DataFrame({"item": ID, "x": TAGS}).explode("x")
    assert tokens_by_item(described(rows)) == tokens_by_item(with_column(TAGS))
    assert described(pd.concat([SHOP, SHOP[:9]])).fingerprint == described(SHOP).fingerprint


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Café-CRÈME, 250 g &amp; <b>more</b>", ["café", "crème", "250", "g", "more"]),
        ("Чайник, हिन्दी", ["чайник", "हिन्दी"]),
        ("ＵＳＢ充电器", ["usb", "充", "充电", "电器", "器"]),
    ],
)
def test_words_are_found_in_any_script(text, wanted):
    assert values.words(pa.array([text], pa.large_string())).text.to_pylist() == wanted


def test_prices_are_read_in_the_usual_spellings():
    prices = ["$1,299.50", "1.299,50 €", "1 299,5", "chf 1'299.5", "1299.5", "ask us"]
    np.testing.assert_array_equal(
        values.numbers(pa.array(prices, pa.large_string())), [1299.5] * 5 + [np.nan]
    )


def test_near_numbers_share_two_tokens_and_far_ones_none():
    found = tokens_by_item(with_column(np.exp(ID), "price"))
    assert [len(found[0] & found[other]) for other in (1, 10, 30)] == [2, 1, 0]


def test_a_token_has_its_columns_slot_and_the_weight_of_its_rarity():
    table = pa.table({"item": ID[:4], "a": ["x", "x", "y", "y"], "b": ["p|q|own", "p|q", "p", "x"]})
    data = described(table)
    row = data.items.slice(0, 1).to_pylist()[0]
    found = sorted(zip(np.array(row["tokens"]) % ATTRIBUTE_SLOTS, row["token_weights"], strict=True))
    wanted = [(0, np.log(2)), (1, np.log(4 / 3) / 2**0.5), (1, np.log(2) / 2**0.5)]
    np.testing.assert_allclose(found, wanted, rtol=1e-6)
    assert len(tokens_by_item(data)[3]) == 1  # the `x` of one column is not that of another


def test_tokens_are_the_same_in_every_release():
    assert tokens_by_item(with_column(ID % 2, "brand"))[0] == {1079764584}


def test_a_long_text_does_not_crowd_out_the_other_columns():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.choice(300, 70, replace=False)) for _ in ID]
    data = described(pa.table({"item": ID, "about": texts, "brand": ID % 2}))
    for found in tokens_by_item(data).values():
        assert len(found) == tokens.MOST_TOKENS and sum(token % ATTRIBUTE_SLOTS for token in found) == 1


def test_the_cosine_of_descriptions_follows_that_of_tokens():
    data = described(SHOP)
    offsets, found, weights = data.attributes
    exact = np.zeros((ITEMS, len(set(found))))
    exact[np.repeat(ID, np.diff(offsets)), np.unique(found, return_inverse=True)[1]] = weights
    exact /= np.linalg.norm(exact, axis=1, keepdims=True)
    content = data.content.astype(float)
    assert np.std(content @ content.T - exact @ exact.T) < 1.2 / tokens.DESCRIPTION_WIDTH**0.5


CELL = (
    st.none()
    | st.sampled_from(["a", "b|c", "1", "2,5", "[", '["a"]', "a b", "手机", " "])
    | st.text(max_size=4)
)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.none() | st.integers(0, 8), CELL, CELL, CELL), max_size=25), st.randoms())
def test_neither_the_order_of_rows_and_columns_nor_the_chunks_change_anything(rows, random):
    table = pd.DataFrame([(0, "a", "b", "1"), *rows], columns=["item", "name", "x", "price"])
    data = described(table)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_CHUNK_ITEMS", 3)
        patch.setattr(tokens, "_PROJECTED_ITEMS", 2)
        other = described(table.sample(frac=1, random_state=random.randrange(100)).iloc[:, ::-1])
    assert other.fingerprint == data.fingerprint
    if data.attributes is not None:
        np.testing.assert_array_equal(other.attributes.weights, data.attributes.weights)
        np.testing.assert_allclose(other.content, data.content, atol=1e-3)


def test_the_fingerprint_covers_the_table():
    tables = [None, SHOP[["product_id"]][:40], SHOP[:40], SHOP[:40].assign(brand=ID[:40] % 2)]
    assert len({described(table).fingerprint for table in tables}) == len(tables)


def test_prepared_data_keeps_its_table_through_filters_and_beside_vectors(tmp_path):
    log = pd.concat([LOG, LOG[:8].assign(ts=99)])
    read(log, item_table=SHOP).save(tmp_path / "data")
    vectors = pa.table({"item": [1, 80], "vector": [[1, 0], [0, 1]]})
    for options in ({}, {"min_item_events": 2}, {"item_vectors": vectors}):
        assert read(tmp_path / "data", **options) == read(log, item_table=SHOP, **options)


def test_a_continued_run_inherits_the_table():
    old = described(SHOP)
    both = update(old)
    assert tokens_by_item(both) == tokens_by_item(old) | {70: set()}
    assert both.items["name"].to_pylist() == [*SHOP.Title, None]


def test_a_later_table_adds_and_replaces_rows_in_the_terms_of_the_first(tmp_path):
    old = described(SHOP)
    before = tokens_by_item(old)
    later = SHOP.loc[[9, 9]].assign(product_id=[3, 70], aisle=None).drop(columns="Title")
    both = update(old, later)
    after = tokens_by_item(both)
    title_slot = old.notes["table"]["columns"]["title"]["slot"]
    assert after[70] == {token for token in before[9] if token % ATTRIBUTE_SLOTS != title_slot}
    assert after[3] == after[9] and both.items["name"][3].as_py() == SHOP.Title[3]
    assert all(after[item] >= before[item] for item in ID if item != 3)

    read(LATER, item_table=later).save(tmp_path / "later")
    assert update(old, log=tmp_path / "later").item_ids == both.item_ids


def test_a_new_column_leaves_the_old_ones_their_slots():
    old = described(SHOP)
    columns = update(old, pa.table({"item": ID, "aisle": ID % 3})).notes["table"]["columns"]
    assert columns.pop("aisle")["slot"] == len(columns) and columns == old.notes["table"]["columns"]


def test_the_ids_are_in_the_column_that_has_the_logs():
    table = pa.table({"sku": [f"s{item}" for item in ID], "id": ID, "brand": ID % 3})
    assert kinds_of(described(table)) == {"brand": "category", "sku": "all distinct"}
    log = LOG.rename(columns={"item": "thing"})
    data = read(log, item_column="thing", item_table=SHOP.assign(thing=ID + 1))
    assert data.items["name"][1].as_py() == SHOP.Title[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,brand\n900,a\n", "None of the item table's ids is in the log.* '900'.* '0'"),
        ("item,brand\n07,a\n12,b\n", "spelled otherwise than in the log, such as '07' for '7'"),
        ("item,brand\n", "has no ids"),
        ("item,brand\n,a\n", "has no ids"),
        ("code,brand\n1,a\n", "which column of the item table has the ids"),
        ("item,brand\n1,a\n2,b,c\n3,d\n", "line 3 has 3 fields"),
    ],
)
def test_the_refusal_of_a_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        described(tmp_path / "items.csv")


def test_the_output_may_not_be_the_table(tmp_path):
    SHOP.to_parquet(tmp_path / "items")
    with pytest.raises(UserError, match="also an input"):
        distgrow.prepare(LOG, tmp_path / "items", item_table=tmp_path / "items")
