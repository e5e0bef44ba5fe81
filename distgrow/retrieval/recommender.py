"""A trained recommender, as Python users hold it."""

from collections.abc import Iterator
from typing import Literal, Unpack

import numpy as np
import pyarrow as pa

from distgrow.caller_state import PickledWhole, entry_point
from distgrow.data.ids import IdIndex
from distgrow.options.commands import DEFAULT_K, RequestOptions
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import EventColumnOptions, Ids, ItemFileOptions
from distgrow.retrieval import representations
from distgrow.retrieval.pipeline import Pipeline, RankedLists
from distgrow.retrieval.request import check_length, read_ids, read_request, reading_like
from distgrow.retrieval.run import Run


class Recommender(PickledWhole):
    """A trained recommender, which takes and gives the log's own ids. `train` and `load` return one."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    @property
    def run(self) -> Run:
        """Its run, which has the folder as `run.path` and the settings as `run.settings`."""
        return self._pipeline.run

    @property
    def step(self) -> int:
        """The training step of its weights."""
        return self._pipeline.step

    @property
    def users(self) -> IdIndex:
        """The users of its log. `users.known` is an Arrow array of their ids."""
        return self._pipeline.ids.users

    @property
    def items(self) -> IdIndex:
        """Its catalog. `items.known` is an Arrow array of the ids."""
        return self._pipeline.ids.items

    @declared_keywords
    def recommend(
        self, users: Ids | None = None, k: int = DEFAULT_K, **options: Unpack[RequestOptions]
    ) -> pa.Table:
        """Each user's top `k` items, as a table of `user_id, rank, item_id, score`.

        The lists are for `users`, or for the users of the log `history`, or else for everyone. `score` is the
        log probability that the item comes next. With `users` or `history`, a fifth column, `popular`, marks
        the users who have no known event.
        """
        return pa.concat_tables(self.stream(users, k, **options))

    @declared_keywords
    @entry_point
    def stream(
        self, users: Ids | None = None, k: int = DEFAULT_K, **options: Unpack[RequestOptions]
    ) -> Iterator[pa.Table]:
        """The table of `recommend` in parts, each for a few thousand users."""
        for lists in self._pipeline.answer(read_request(self.run, users, k, options)):
            yield lists.table()

    @declared_keywords
    def similar(
        self, items: Ids | None = None, k: int = DEFAULT_K, **options: Unpack[ItemFileOptions]
    ) -> pa.Table:
        """Each item's `k` most similar items, as a table of `item_id, rank, similar_item_id, score`.

        The lists are for `items`, or else for every item. `score` is the cosine of the two items' vectors.
        """
        return pa.concat_tables(self.stream_similar(items, k, **options))

    @declared_keywords
    @entry_point
    def stream_similar(
        self, items: Ids | None = None, k: int = DEFAULT_K, **options: Unpack[ItemFileOptions]
    ) -> Iterator[pa.Table]:
        """The table of `similar` in parts, each for a few thousand items."""
        check_length(k)
        item_ids = self.items.known
        if items is None:
            queries = np.arange(len(item_ids))
        else:
            reading = reading_like(self.run, None, select(EventColumnOptions, options))
            queries = self._pipeline.ids.known_items(read_ids(items, "item", reading), needed=True)
        k = min(k, len(item_ids))
        for chunk, neighbours, cosines in representations.nearest(self._pipeline.network, queries, k):
            lists = RankedLists(item_ids.take(chunk), neighbours, cosines, item_ids)
            yield lists.table(owner_column="item_id", item_column="similar_item_id")

    def item_vectors(self) -> pa.Table:
        """What the encoder reads for each item, as a table of `item_id, vector`."""
        return pa.concat_tables(self.stream_vectors("item"))

    def user_vectors(self) -> pa.Table:
        """What the encoder makes of each user's history, as a table of `user_id, vector`."""
        return pa.concat_tables(self.stream_vectors("user"))

    @entry_point
    def stream_vectors(self, role: Literal["item", "user"]) -> Iterator[pa.Table]:
        """The table of `item_vectors` or of `user_vectors` in parts."""
        network = self._pipeline.network
        if role == "item":
            ids = self.items.known
            chunks = representations.of_items(network)
        else:
            ids = self.users.known
            chunks = representations.of_users(network, self._pipeline.ids.stored_histories)
        for chunk, vectors in chunks:
            column = pa.FixedSizeListArray.from_arrays(vectors.numpy().ravel(), vectors.shape[1])
            yield pa.table({f"{role}_id": ids[chunk], "vector": column})
