"""Merges a batch of HTTP requests into few of the pipeline's, and splits the lists among them again."""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distgrow.data import ids
from distgrow.data.arrays import offsets_of
from distgrow.retrieval.pipeline import Pipeline, RankedLists
from distgrow.retrieval.request import GivenHistories, Request
from distgrow.serving.requests import Answer, ManyLists, OneList, RecommendRequest

_SCORE_DECIMALS = 5


@dataclass(frozen=True)
class Handler:
    """A function from a batch of requests to their answers."""

    pipeline: Pipeline

    def __call__(self, batch: list[RecommendRequest]) -> list[Answer]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for position, request in enumerate(batch):
            groups[_merge_key(request)].append(position)

        answers: dict[int, Answer] = {}
        for positions in groups.values():
            merged = self._merge([batch[position] for position in positions])
            lists = itertools.chain.from_iterable(map(_as_json, self.pipeline.answer(merged)))
            for position in positions:
                users = batch[position].users
                if users is None:
                    answers[position] = next(lists)
                else:
                    answers[position] = ManyLists(lists=list(itertools.islice(lists, len(users))))
        return [answers[position] for position in range(len(batch))]

    def _merge(self, group: list[RecommendRequest]) -> Request:
        first = group[0]
        item_type = self.pipeline.ids.items.known.type
        users = None
        histories = None
        if first.history is None:
            user_ids = [user for request in group for user in request.user_ids]
            users = _id_array(user_ids, self.pipeline.ids.users.known.type)
        else:
            histories = _anonymous_histories([request.history or [] for request in group], item_type)
        return Request(
            first.k,
            users=users,
            histories=histories,
            items=None if first.items is None else _id_array(first.items, item_type),
            exclude=None if first.exclude is None else _id_array(first.exclude, item_type),
            keep_seen=first.keep_seen,
            lenient=True,
        )


def _merge_key(request: RecommendRequest) -> Hashable:
    """Equal for requests that differ only in whom they are for."""
    items = None if request.items is None else tuple(request.items)
    exclude = None if request.exclude is None else tuple(request.exclude)
    return request.history is None, request.k, request.keep_seen, items, exclude


def _id_array(values: list[int | str], stored_type: pa.DataType) -> pa.Array:
    """Ids in the type that the run stores, which is the quickest to look up, or else as text."""
    try:
        return pa.array(values, stored_type)
    except (pa.ArrowException, OverflowError, TypeError):  # numbers among text, or text among numbers
        return pa.array([str(value) for value in values], ids.TEXT)


def _anonymous_histories(histories: list[list[int | str]], item_type: pa.DataType) -> GivenHistories:
    events = [item for history in histories for item in history]
    lengths = np.array([len(history) for history in histories])
    return GivenHistories(
        user_ids=pa.nulls(len(histories), pa.int64()),
        item_ids=_id_array(events, item_type),
        item=np.arange(len(events)),
        offsets=offsets_of(lengths),
    )


def _as_json(lists: RankedLists) -> list[OneList]:
    assert lists.popular is not None  # no HTTP request is for everyone
    # Whole arrays become Python objects at once, padding and all, which is far quicker than list by list.
    flat_ids = lists.item_ids.take(np.maximum(lists.item, 0).ravel()).to_numpy(zero_copy_only=False)
    item_ids = flat_ids.reshape(lists.item.shape).tolist()
    scores = lists.score.astype(float).round(_SCORE_DECIMALS).tolist()
    lengths = (lists.item >= 0).sum(axis=1).tolist()
    popular = lists.popular.tolist()
    return [
        {"items": item_ids[row][:length], "scores": scores[row][:length], "popular": popular[row]}
        for row, length in enumerate(lengths)
    ]
