"""An item table as the categorical features that RecTools embeds."""

import pandas as pd

from benchmarks.forward.questions import Questions

MIN_ITEMS = 3  # that share a value; a rarer one says little more than the item's id


def item_features(questions: Questions, items: pd.Series, kind: str | None) -> pd.DataFrame | None:
    """Rows of `id`, `feature` and `value`: the items' categories, and with kind "words" their words too."""
    task = questions.task
    if kind is None or task.item_table is None:
        return None
    table = pd.read_parquet(questions.data / task.item_table).set_index("item_id")
    table = table[table.index.isin(items)]
    columns = {name: table[name] for name in task.category_columns}
    if kind == "words":
        columns |= {name: table[name].str.lower().str.findall(r"[a-z]{3,}") for name in task.text_columns}
    values = pd.concat({name: column.explode().dropna().astype(str) for name, column in columns.items()})
    features = values.rename_axis(["feature", "id"]).reset_index(name="value").drop_duplicates()
    return features[features.groupby(["feature", "value"])["id"].transform("size") >= MIN_ITEMS]
