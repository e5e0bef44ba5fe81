"""What a request may ask, and the answers to a batch of them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from distgrow.data import ids
from distgrow.data.arrays import offsets_of
from distgrow.data.histories import Histories
from distgrow.retrieval.recommender import Recommender
from distgrow.retrieval.top_k import chunks

MOST_USERS, MOST_K, MOST_ITEMS = 1000, 1000, 100_000
Id = StrictInt | StrictStr
Items = Annotated[list[Id], Field(max_length=MOST_ITEMS)]


class RecommendRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    user: Id | None = None
    users: Annotated[list[Id], Field(min_length=1, max_length=MOST_USERS)] | None = None
    history: Items | None = None  # oldest first
    k: Annotated[int, Field(ge=1, le=MOST_K)] = 10
    items: Items | None = None
    exclude: Items | None = None
    keep_seen: bool | None = None

    @model_validator(mode="after")
    def _has_one_subject(self) -> "RecommendRequest":
        if (self.user is None) + (self.users is None) + (self.history is None) != 2:
            raise ValueError("give exactly one of user, users and history")
        return self

    @property
    def lists(self) -> int:
        return len(self.users) if self.users else 1

    @property
    def cost(self) -> int:
        """In lists of ten. One with limits of its own is searched for alone."""
        return self.lists * -(-self.k // 50) + 16 * (self.items is not None or self.exclude is not None)


def _places(index: ids.IdIndex, names: list[int | str]) -> np.ndarray:
    try:
        return index.find(pa.array(names, index.known.type))
    except (pa.ArrowException, OverflowError, TypeError):  # numbers among text, or text among numbers
        return index.find(pa.array(list(map(str, names)), ids.TEXT))


@dataclass(frozen=True)
class Handler:
    model: Recommender

    def __call__(self, asks: list[RecommendRequest]) -> list[Any]:
        """Asks that differ only in whom they are for are ranked together."""
        groups: dict[Any, list[int]] = defaultdict(list)
        for number, ask in enumerate(asks):
            limits = (None if names is None else tuple(names) for names in (ask.items, ask.exclude))
            groups[ask.history is None, ask.k, ask.keep_seen, *limits].append(number)
        answers: list[Any] = [None] * len(asks)
        for numbers in groups.values():
            lists = iter(self._lists([asks[number] for number in numbers]))
            for number in numbers:
                users = asks[number].users
                answers[number] = {"lists": [next(lists) for _ in users]} if users else next(lists)
        return answers

    def _known(self, names: list[int | str] | None) -> np.ndarray | None:
        found = None if names is None else _places(self.model.items, names)
        return None if found is None else found[found >= 0]

    def _histories(self, asks: list[RecommendRequest]) -> tuple[Histories, pa.Array]:
        """And the users' ids, which are null where the model does not know them."""
        if asks[0].history is None:
            names = [user for ask in asks for user in (ask.users or () if ask.user is None else [ask.user])]
            found = _places(self.model.users, names)
            return self.model.histories_of(found), self.model.users.known.take(
                pa.array(found, mask=found < 0)
            )
        item = _places(self.model.items, [name for ask in asks for name in ask.history or ()]).astype(
            np.int32
        )
        offsets = offsets_of(item >= 0)[offsets_of(np.array([len(ask.history or ()) for ask in asks]))]
        return Histories(item[item >= 0], offsets[:-1], offsets[1:]), pa.nulls(len(asks), pa.int64())

    def _lists(self, asks: list[RecommendRequest]) -> list[dict[str, Any]]:
        model, first, (histories, users), lists = self.model, asks[0], self._histories(asks), []
        ranker, k = (
            model.ranker(self._known(first.items), self._known(first.exclude)),
            min(first.k, len(model.items.known)),
        )
        for chunk in chunks(histories, k):
            some = histories[chunk]
            found, scores = model.rank(ranker, some, k, first.keep_seen, users[chunk])
            names = model.items.known.take(np.maximum(found, 0).ravel()).to_numpy(False).reshape(found.shape)
            columns = (
                names.tolist(),
                scores.astype(float).round(5).tolist(),
                (found >= 0).sum(1).tolist(),
                some.lengths.tolist(),
            )
            lists += [
                {"items": a[:n], "scores": b[:n], "popular": not known}
                for a, b, n, known in zip(*columns, strict=True)
            ]
        return lists
