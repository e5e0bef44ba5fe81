"""A trained model, in the user's own ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from distgrow.catalog.team import Team
from distgrow.config import chosen
from distgrow.data import ids, prepared, preparing, reader
from distgrow.data.arrays import offsets_of
from distgrow.data.histories import Histories
from distgrow.errors import UserError
from distgrow.files import Location
from distgrow.messages import logger
from distgrow.recommendation.ranking import Ranker, chunks
from distgrow.run.folder import Run
from distgrow.run.loading import load_network, with_memory


class Model:
    """What `distgrow.train` and `distgrow.load` return."""

    def __init__(self, path: Location) -> None:
        self.run = Run(path)
        self._model = with_memory(self.run, load_network(self.run, Team())[0])
        self._ranker = Ranker(self._model)
        self._users, self._items = ids.Index(self.run.data.user_ids), ids.Index(self.run.data.item_ids)

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> pa.Table:
        """A table of `user_id, rank, item_id, score`. The options are those of `stream`."""
        return pa.concat_tables(self.stream(users, k, **options))

    def stream(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: reader.Log = None,
        items: Any = None,
        keep_seen: bool | None = None,
        user_column: str | None = None,
        item_column: str | None = None,
        time_column: str | None = None,
    ) -> Iterator[pa.Table]:
        """Recommendations, a few thousand users at a time.

        They are for `users` (ids, or a file of them), or the users of the log `history`, or else everyone.
        `items` (ids, or a file) limits the candidates. `score` is the log probability of the next item.
        """
        if k < 1:
            raise UserError(f"k must be at least 1, not {k}.")
        if users is not None and history is not None:
            raise UserError("Give users or a history, not both.")
        if history is None:
            names, histories = self._stored(users, user_column)
        else:
            request = preparing.Request(history, None, None, user_column, item_column, time_column)
            names, histories = self._brought(preparing.prepare(request))
        if strangers := int((histories.lengths == 0).sum()):
            logger.warning(
                "%d of %d users have no known event, and get popular items.", strangers, len(names)
            )
        ranker = self._ranker if items is None else Ranker(self._model, self._candidates(items, item_column))
        drop_seen = not (chosen(self.run.settings.data.keep_seen) if keep_seen is None else keep_seen)
        k = min(k, len(self.run.data.items))
        for chunk in chunks(histories, k):
            found, scores = ranker.rank(histories[chunk], k, drop_seen)
            if (scores == np.inf).any():
                raise UserError(f"The model in {self.run.path} gives NaN scores: its weights are damaged.")
            user, place = np.nonzero(found >= 0)
            columns = [
                names.take(user + chunk.start),
                place + 1,
                self.run.data.item_ids.take(found[user, place]),
            ]
            yield pa.table([*columns, scores[user, place]], names=["user_id", "rank", "item_id", "score"])

    def _stored(self, users: Any, column: str | None) -> tuple[pa.Array, Histories]:
        data = self.run.data
        everyone = Histories(data.item, data.offsets[:-1], data.offsets[1:])
        if users is None:
            return data.user_ids, everyone
        names, found = _look_up(users, "user", column, self._users)
        histories = everyone[found]
        return names, Histories(
            data.item, histories.start, np.where(found < 0, histories.start, histories.stop)
        )

    def _brought(self, log: prepared.Prepared) -> tuple[pa.Array, Histories]:
        item = self._items.find(log.item_ids)[log.item]
        if unknown := int((item < 0).sum()):
            logger.warning("%d of %d events are of items that the model does not know.", unknown, len(item))
        offsets = offsets_of(item >= 0)[log.offsets]
        return log.user_ids, Histories(item[item >= 0], offsets[:-1], offsets[1:])

    def _candidates(self, items: Any, column: str | None) -> np.ndarray:
        _, found = _look_up(items, "item", column, self._items)
        if (found < 0).all():
            raise UserError("None of the given items is in the model's catalog.")
        if unknown := int((found < 0).sum()):
            logger.warning("%d of the %d given items are not in the model's catalog.", unknown, len(found))
        return found[found >= 0]


def _look_up(given: Any, role: str, column: str | None, index: ids.Index) -> tuple[pa.Array, np.ndarray]:
    """The distinct ids of a list, a table or a file, in their order, and their places in the index."""
    if reader.is_named(given) or hasattr(given, "columns"):
        values = reader.read_ids(given, role, column)
    else:
        try:
            values = pa.chunked_array([given])
        except (pa.ArrowException, TypeError, OverflowError):
            values = pa.chunked_array([[str(value) for value in np.atleast_1d(given)]])
    names = ids.listed(values, role)
    if not len(names):
        raise UserError(f"No {role} ids were given.")
    found = index.find(names)
    as_stored = names.type != index.known.type and found.min() >= 0
    return (index.known.take(found) if as_stored else names), found
