"""New users, limits on the candidates, similar items and vectors."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import distgrow
from distgrow.data.synthetic import AISLE
from distgrow.retrieval import representations


@pytest.fixture(scope="module")
def model(trained):
    return distgrow.load(trained)


def test_a_stranger_gets_what_is_popular_lately_and_is_marked(model, shop):
    log = pd.read_parquet(shop)
    counts = log[log.timestamp >= log.timestamp.quantile(0.95, interpolation="higher")].item_id.value_counts()
    history = pa.table({"user": ["new", "lost"], "item": [5, 9999]})
    found = model.recommend(history=history, k=3, exclude=[counts.index[0]]).to_pandas()
    assert found.groupby("user_id").popular.all().to_dict() == {"lost": True, "new": False}
    assert counts[found[found.popular].item_id].tolist() == counts.iloc[1:4].tolist()
    assert model.recommend([1, -5], k=1)["popular"].to_pylist() == [False, True]


def test_denied_items_go_before_the_list_is_cut_and_few_candidates_shorten_it(model):
    whole = model.recommend([1], k=20)["item_id"].to_pylist()
    assert model.recommend([1], exclude=[*whole[:10:2], 9999])["item_id"].to_pylist() == (
        whole[1:10:2] + whole[10:15]
    )
    assert model.recommend([1], items=whole[:4], exclude=whole[:1])["item_id"].to_pylist() == whole[1:4]
    assert len(model.recommend([1, -5], items=whole[:1], exclude=whole[:1])) == 0
    assert model.recommend([1], exclude=[]) == model.recommend([1])


def test_similar_items_are_the_nearest_exported_vectors_and_share_an_aisle(
    model, trained, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(representations, "_COMPARED", 70)
    assert (
        command(
            "export", trained, "--items", tmp_path / "items.parquet", "--users", tmp_path / "users.parquet"
        )[0]
        == 0
    )
    assert command("similar", trained, "--all", "-k", 4, "--out", tmp_path / "similar.csv")[0] == 0
    items, users, similar = (
        pd.read_parquet(tmp_path / "items.parquet"),
        pd.read_parquet(tmp_path / "users.parquet"),
        pd.read_csv(tmp_path / "similar.csv"),
    )
    unit = np.stack(items.vector) / np.linalg.norm(np.stack(items.vector), axis=1, keepdims=True)
    cosines = unit @ unit.T - 9 * np.eye(len(unit))
    assert (
        similar.similar_item_id.tolist()
        == items.item_id.to_numpy()[np.argsort(-cosines)[:, :4]].ravel().tolist()
    )
    assert (similar.item_id // AISLE == similar.similar_item_id // AISLE).mean() > 0.7
    assert np.stack(users.vector).shape == (1200, 64) and users.user_id.tolist() == list(range(1200))
    assert (
        len(model.similar([3], k=999)) == 299
        and "ends in .parquet" in command("export", trained, "--items", "a.csv")[2]
    )
