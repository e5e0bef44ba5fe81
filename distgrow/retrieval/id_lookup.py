"""From a request's ids to the numbers and histories that the model works with."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgrow.data.histories import Histories
from distgrow.data.id_values import TEXT
from distgrow.data.ids import ExtendedIds, IdIndex, cast_where_exact, sorted_distinct
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.retrieval.completing import Completer
from distgrow.retrieval.request import GivenHistories, Request
from distgrow.retrieval.run import Run


class Subjects(NamedTuple):
    """Whom a request is for."""

    user_ids: pa.Array
    histories: Histories
    # The catalog, and then the histories' other items. An id that the catalog's type cannot hold is null.
    item_ids: ExtendedIds


class IdLookup:
    """A run's user ids, item ids and stored histories.

    With `keeps_unknown`, items that the run does not know stay in a history, numbered on from the catalog's
    end. Any other id that it does not know is passed over, with a warning unless the request is lenient.
    """

    def __init__(self, run: Run, keeps_unknown: bool) -> None:
        data = run.data
        self.users = IdIndex(data.user_ids)
        self.items = IdIndex(data.item_ids)
        self.stored_histories = data.whole_histories()
        self._catalog = ExtendedIds(data.item_ids, data.item_ids[:0])
        self._keeps_unknown = keeps_unknown
        self._complete = Completer(run)

    def subjects(self, request: Request) -> Subjects:
        """An unknown user's history is empty."""
        if request.histories is not None:
            subjects = self._given(request.histories, request.lenient)
        elif request.users is not None:
            subjects = Subjects(*self._stored_for(request.users), self._catalog)
        else:
            subjects = Subjects(self.users.known, self.stored_histories, self._catalog)
        if not request.lenient:
            is_empty = subjects.histories.lengths == 0
            _warn_of(is_empty, "users have no known event, and get recently popular items.")
        return subjects

    def known_items(self, item_ids: pa.Array, *, lenient: bool = False, needed: bool = False) -> np.ndarray:
        """The numbers of those items that are in the catalog. With `needed`, there must be one."""
        items = self.items.find(item_ids)
        unknown = items < 0
        if lenient:
            return items[~unknown]
        if needed and len(items) == 0:
            raise UserError("No item ids were given.")
        if needed and unknown.all():
            raise UserError("None of the given items is in the model's catalog.")
        if unknown.any():
            logger.warning(
                "%d of the %d given items are not in the model's catalog.", unknown.sum(), len(items)
            )
        return items[~unknown]

    def _stored_for(self, user_ids: pa.Array) -> tuple[pa.Array, Histories]:
        if len(user_ids) == 0:
            raise UserError("No user ids were given.")
        users = self.users.find(user_ids)
        if user_ids.type != self.users.known.type and users.min() >= 0:
            user_ids = self.users.known.take(users)  # the text `7` comes back as the log's integer
        histories = self.stored_histories[users]
        return user_ids, replace(histories, stop=np.where(users < 0, histories.start, histories.stop))

    def _given(self, given: GivenHistories, lenient: bool) -> Subjects:
        catalog = self.items.known
        code = self.items.find(given.item_ids).astype(np.int32)
        is_unknown = code < 0
        # As text, two ids are in the same order whatever other ids come with them.
        unknown_texts = pa.chunked_array([given.item_ids.filter(is_unknown).cast(TEXT)])
        unknown_code, unknown_ids = sorted_distinct(unknown_texts)
        code[is_unknown] = len(catalog) + unknown_code
        item_ids = ExtendedIds(catalog, cast_where_exact(unknown_ids, catalog.type))

        start = given.offsets[:-1]
        stop = given.offsets[1:]
        histories = Histories(code[given.item], start, stop, time=given.seconds, type=given.type)
        is_known = histories.item < len(catalog)
        if not lenient:
            _warn_of(~is_known, "events are of items that the model does not know.")
        if not self._keeps_unknown:
            histories = histories.where(is_known)
        return Subjects(given.user_ids, self._complete(histories), item_ids)


def _warn_of(affected: np.ndarray, what: str) -> None:
    if affected.any():
        logger.warning("%d of %d %s", affected.sum(), len(affected), what)
