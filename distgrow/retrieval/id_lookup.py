"""From a request's ids to the numbers and histories that the model works with."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from distgrow.data.arrays import offsets_of
from distgrow.data.histories import Histories
from distgrow.data.ids import IdIndex
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.retrieval.request import GivenHistories, Request


class IdLookup:
    """A run's user ids, item ids and stored histories.

    An id that the run does not know is passed over, with a warning unless the request is lenient.
    """

    def __init__(self, data: Prepared) -> None:
        self.users = IdIndex(data.user_ids)
        self.items = IdIndex(data.item_ids)
        self.stored_histories = Histories(data.item, data.offsets[:-1], data.offsets[1:])

    def histories(self, request: Request) -> tuple[pa.Array, Histories]:
        """The ids of the users whom a request is for, and their histories. An unknown user's is empty."""
        if request.histories is not None:
            user_ids = request.histories.user_ids
            histories = self._known_events(request.histories, request.lenient)
        elif request.users is not None:
            user_ids, histories = self._stored_for(request.users)
        else:
            user_ids = self.users.known
            histories = self.stored_histories
        if not request.lenient:
            _warn_of(histories.lengths == 0, "users have no known event, and get recently popular items.")
        return user_ids, histories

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

    def _known_events(self, given: GivenHistories, lenient: bool) -> Histories:
        item = self.items.find(given.item_ids).astype(np.int32)[given.item]  # [events]
        known = item >= 0
        if not lenient:
            _warn_of(~known, "events are of items that the model does not know.")
        offsets = offsets_of(known)[given.offsets]
        return Histories(item[known], offsets[:-1], offsets[1:])


def _warn_of(affected: np.ndarray, what: str) -> None:
    if affected.any():
        logger.warning("%d of %d %s", affected.sum(), len(affected), what)
