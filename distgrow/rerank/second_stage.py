"""A reranker as the stage after a recommender."""

import numpy as np
import pyarrow as pa

from distgrow.data.arrays import offsets_of, owners, ranges
from distgrow.data.histories import Histories
from distgrow.data.ids import ExtendedIds
from distgrow.rerank.list_history import ListHistory
from distgrow.rerank.lists import CodedIds, Lists
from distgrow.rerank.reranker import LoadedReranker

# The models skip some events, such as those on a list's own candidates, so they get more than they read.
_HISTORY_MARGIN = 4


class SecondStage:
    """A reranker that orders the first items of a recommender's lists."""

    def __init__(self, model: LoadedReranker) -> None:
        model.warn_if_unused()
        self._model = model
        self.candidates = model.most_candidates  # how many of the recommender's best items it looks at

    def reorder(
        self,
        user_ids: pa.Array,
        histories: Histories,
        item_ids: ExtendedIds,
        items: np.ndarray,
        scores: np.ndarray,
        k: int,
    ) -> np.ndarray:
        """[users, k] columns of the recommender's `items` and `scores` [users, n], in the new order.

        Items are positions in the catalog `item_ids`, and −1 pads a list. The reranker fills only as many
        positions as its training lists showed. The other items follow in the recommender's order.
        """
        width = items.shape[1]
        starting_order = np.tile(np.arange(width), (len(items), 1))
        sizes = (items[:, : self.candidates] >= 0).sum(axis=1)
        users = np.flatnonzero(sizes > 1)
        if not self._model.used or len(users) == 0:
            return starting_order[:, :k]

        settings = self._model.run.settings.rerank
        shown = np.minimum(sizes[users], min(k, settings.length))
        # A permutation cannot bring in a candidate that is not shown.
        sizes = shown if settings.operation == "permutation" else sizes[users]
        user = users[owners(sizes)]  # [candidates]
        column = ranges(np.zeros_like(sizes), sizes)  # [candidates]
        distinct_items, item_codes = np.unique(items[user, column], return_inverse=True)
        lists = Lists(
            id=pa.array(users),
            start=offsets_of(sizes)[:-1],
            size=sizes,
            shown=shown,
            item=CodedIds(item_codes, item_ids.take(distinct_items)),
            positive=None,
            score=scores[user, column],
            context={"user": _coded_users(user_ids, users)},
            earlier=self._recent_history(histories[users], distinct_items, item_ids),
        )

        chosen = self._model.order(lists)
        sort_key = starting_order + width  # behind every position that the reranker gives
        sort_key[user[chosen], column[chosen]] = lists.positions
        return np.argsort(sort_key, axis=1)[:, :k]

    def _recent_history(
        self, histories: Histories, candidates: np.ndarray, item_ids: ExtendedIds
    ) -> ListHistory:
        """The events that the models can read. Only their items are renumbered, not the whole catalog."""
        stored = self._model.stored
        events_read = self._model.run.settings.model.history
        if stored.stage is not None:
            events_read = max(events_read, stored.stage.settings.model.history)
        recent = histories.tail(_HISTORY_MARGIN * events_read)
        events = recent.events()
        distinct_items, codes = np.unique(np.append(events, candidates), return_inverse=True)
        renumbered = Histories.packed(codes[: len(events)], recent.lengths)
        return ListHistory(renumbered, item_ids.take(distinct_items), timed=stored.facts["timed"])


def _coded_users(user_ids: pa.Array, users: np.ndarray) -> CodedIds:
    """The ids of some users. A null, which marks someone anonymous, becomes a blank."""
    is_named = user_ids.is_valid().to_numpy(zero_copy_only=False)
    placeholder = pa.scalar(0).cast(user_ids.type)
    return CodedIds(np.where(is_named[users], users, -1), user_ids.fill_null(placeholder))
