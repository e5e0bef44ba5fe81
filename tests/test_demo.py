"""The demo's shop. The command itself starts workers, and is tested with the private cluster."""

from distgrow.demo import demo_items, demo_log


def test_the_shop_has_baskets_names_and_one_product_that_nobody_has_bought():
    log = demo_log().to_pandas()
    items = demo_items().to_pandas()
    assert not log.duplicated().any()
    assert log.groupby(["user_id", "timestamp"]).size().mean() > 2
    assert items.item_id.is_unique and items.name.is_unique
    assert items.name[~items.item_id.isin(log.item_id)].tolist() == ["Nova green tea"]
