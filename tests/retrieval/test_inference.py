"""New users, limits on the candidates, similar items and vectors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distgrow
from distgrow.data.synthetic import AISLE
from distgrow.retrieval import representations


@pytest.fixture(scope="module")
def model(trained):
    return distgrow.load(trained)


def test_a_stranger_gets_what_is_popular_lately_and_is_marked(model, shop):
    log = pd.read_parquet(shop)
    is_recent = log.timestamp >= log.timestamp.quantile(0.95, interpolation="higher")
    counts = log[is_recent].item_id.value_counts()
    found = model.recommend([1, -5], k=3, exclude=[counts.index[0]]).to_pandas()
    assert found.groupby("user_id").popular.all().to_dict() == {1: False, -5: True}
    assert counts[found[found.popular].item_id].tolist() == counts.iloc[1:4].tolist()


def test_a_user_with_only_unknown_items_is_marked_and_gets_popular_ones(model):
    history = pa.table({"user": ["new", "lost"], "item": [5, 9999]})
    found = model.recommend(history=history, k=3).to_pandas()
    assert found.groupby("user_id").popular.all().to_dict() == {"lost": True, "new": False}
    strangers_list = model.recommend([-5], k=10)["item_id"].to_pylist()
    assert set(found[found.popular].item_id) < set(strangers_list)


def test_denied_items_go_before_the_list_is_cut_and_few_candidates_shorten_it(model):
    whole = model.recommend([1], k=20)["item_id"].to_pylist()
    without_odd_ranks = model.recommend([1], exclude=[*whole[:10:2], 9999])["item_id"].to_pylist()
    assert without_odd_ranks == whole[1:10:2] + whole[10:15]
    assert model.recommend([1], items=whole[:4], exclude=whole[:1])["item_id"].to_pylist() == whole[1:4]
    assert len(model.recommend([1, -5], items=whole[:1], exclude=whole[:1])) == 0
    assert model.recommend([1], exclude=[]) == model.recommend([1])


def test_similar_items_are_the_nearest_exported_vectors_and_share_an_aisle(
    trained, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(representations, "_VECTORS_PER_CHUNK", 70)
    _, out, _ = command("export", trained, "--items", "items.parquet", "--users", "users.parquet")
    assert out == "Wrote 300 item vectors to items.parquet.\nWrote 1,200 user vectors to users.parquet.\n"
    _, out, _ = command("similar", trained, "--all", "-k", 4, "--out", "similar.csv")
    assert out == "Wrote 1,200 similar items to similar.csv.\n"

    items = pd.read_parquet("items.parquet")
    vectors = np.stack(items.vector)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = unit @ unit.T
    np.fill_diagonal(cosines, -np.inf)
    nearest = items.item_id.to_numpy()[np.argsort(-cosines)[:, :4]]
    similar = pd.read_csv("similar.csv")
    assert similar.similar_item_id.tolist() == nearest.ravel().tolist()
    assert (similar.item_id // AISLE == similar.similar_item_id // AISLE).mean() > 0.7

    users = pd.read_parquet("users.parquet")
    assert np.stack(users.vector).shape == (1200, 64)
    assert users.user_id.tolist() == list(range(1200))


def test_an_item_is_similar_to_every_other_but_not_to_itself(model):
    others = model.similar([3], k=999)["similar_item_id"].to_pylist()
    assert sorted(others) == [item for item in range(300) if item != 3]


def test_the_functions_that_write_files_write_the_models_tables(model, trained, tmp_path):
    out = tmp_path / "out.parquet"
    assert distgrow.recommend(trained, out, users=[1, 2], k=3, exclude=[5]) == 6
    assert pq.read_table(out) == model.recommend([1, 2], 3, exclude=[5])
    assert distgrow.similar(trained, out, items=[7], k=2) == 2
    assert pq.read_table(out) == model.similar([7], 2)
    assert distgrow.export(trained, items=out) == {"items": 300}
    assert pq.read_table(out).to_pydict() == model.item_vectors().to_pydict()
