"""Candidates and evidence from what describes the items: the item table, or the user's own vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from distgrow.data.prepared import ATTRIBUTE_SLOTS, Attributes
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import kernel
from distgrow.partition.item_features import centred_features, mean_feature
from distgrow.rescoring.counting import slot_of
from distgrow.rescoring.own_items import Timeline

SIMILAR_ITEMS = 17  # that a run keeps for each item, which is one of them
_SOURCE_EVENTS = 8  # a user's last, whose similar items are candidates
_COMPARED_EVENTS = 8  # a user's last, with whose vectors a candidate's is compared
_COSINE_COLUMNS = 3
_COMPARED_AT_ONCE = 64  # users

_PROFILE_EVENTS = 400  # a user's last, whose tokens make their profile
_HALF_LIVES = np.array([0.7, 12.0])  # in visits: a profile has each token's share of the events at both
_SLOTS = 1 << 15  # of a hash table: a power of two, well above a profile's tokens
_TOKEN_BITS = 0x7FFFFFFF


@dataclass(frozen=True)
class Content:
    """What describes each item of the catalog."""

    vectors: np.ndarray  # [items, width]
    attributes: Attributes | None
    similar: IntArray  # [items, SIMILAR_ITEMS]

    @cached_property
    def _mean(self) -> torch.Tensor:
        return mean_feature(self.vectors)

    def _last_items(self, timeline: Timeline, count: int) -> IntArray:
        """[users, count] newest first, with −1 for none and for an item beyond the catalog."""
        histories = timeline.histories
        places = histories.stop[:, None] - 1 - np.arange(count)
        items = histories.item[places.clip(min=0)]
        return np.where((places >= histories.start[:, None]) & (items < len(self.vectors)), items, -1)

    def nominees(self, timeline: Timeline) -> IntArray:
        """[users, n] the items like the last few, the most similar and the most recent first; −1 is none."""
        last_items = self._last_items(timeline, _SOURCE_EVENTS)
        similar = np.where(last_items[..., None] >= 0, self.similar[last_items], -1)
        histories = timeline.histories
        places = (histories.stop[:, None] - 1 - np.arange(_SOURCE_EVENTS)).clip(min=0)
        priority = (1 + timeline.visit_age[places, None]) * (1 + np.arange(SIMILAR_ITEMS))
        order = np.argsort(priority.reshape(len(similar), -1), axis=1, kind="stable")
        return np.take_along_axis(similar.reshape(len(similar), -1), order, axis=1)

    def evidence(self, timeline: Timeline, items: IntArray) -> FloatArray:
        """[users, places, columns] ≥ 0."""
        items = np.where(items < len(self.vectors), items, -1)
        cosines = self._cosines(self._last_items(timeline, _COMPARED_EVENTS), items)
        if self.attributes is None:
            return cosines
        shares = np.zeros((*items.shape, len(_HALF_LIVES) * ATTRIBUTE_SLOTS), np.float32)
        recent = timeline.histories.tail(_PROFILE_EVENTS)
        _share_tokens(
            recent.item, recent.start, recent.stop, timeline.visit_age, *self.attributes, items, shares
        )
        return np.concatenate([cosines, shares], axis=-1)

    def _cosines(self, last_items: IntArray, items: IntArray) -> FloatArray:
        """With the last item, the largest with any of the last, and their mean."""
        distinct, places = np.unique(np.hstack([last_items, items]), return_inverse=True)
        vectors = centred_features(self.vectors, distinct, self._mean)
        vectors[torch.from_numpy(distinct < 0)] = 0
        events = torch.from_numpy((last_items >= 0).sum(1, keepdims=True).clip(min=1))

        parts = []
        for chunk in torch.from_numpy(places).split(_COMPARED_AT_ONCE):
            of_events, of_items = vectors[chunk].tensor_split([_COMPARED_EVENTS], dim=1)
            parts.append(of_items @ of_events.mT)
        cosines = torch.cat(parts).clamp_min_(0)  # [users, places, events]
        columns = [cosines[..., 0], cosines.amax(2), cosines.sum(2) / events]
        return (3 * torch.stack(columns, dim=-1)).expm1_().numpy()  # the gate takes log(1 + x)


@kernel
def _share_tokens(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    visit_age: IntArray,
    offsets: IntArray,
    tokens: IntArray,
    weights: FloatArray,
    items: IntArray,
    shares: FloatArray,
) -> None:
    """For each half-life and column of the table: how much of the user's profile an item's tokens cover."""
    catalog_size = len(offsets) - 1
    keys = np.empty(_SLOTS, np.int32)
    profile = np.empty((_SLOTS, len(_HALF_LIVES)), np.float32)
    fading = np.empty(len(_HALF_LIVES), np.float32)
    totals = np.empty(len(_HALF_LIVES), np.float32)
    for user in range(len(start)):
        mentions = 0
        for item in events[start[user] : stop[user]]:
            if item < catalog_size:
                mentions += offsets[item + 1] - offsets[item]
        size = 2
        while size < min(_SLOTS, 2 * mentions):
            size *= 2
        keys[:size] = -1

        totals[:] = 0
        for event in range(start[user], stop[user]):
            for index, half_life in enumerate(_HALF_LIVES):
                fading[index] = np.exp2(-visit_age[event] / half_life)
                totals[index] += fading[index]
            item = events[event]
            if item >= catalog_size:
                continue
            for token in tokens[offsets[item] : offsets[item + 1]]:
                key = np.int64(token & _TOKEN_BITS)
                slot = slot_of(keys, size, key)
                if keys[slot] < 0:
                    keys[slot] = key
                    profile[slot] = 0
                for index in range(len(_HALF_LIVES)):
                    profile[slot, index] += fading[index]

        for place, item in enumerate(items[user]):
            if item < 0:
                continue
            for mention in range(offsets[item], offsets[item + 1]):
                slot = slot_of(keys, size, np.int64(tokens[mention] & _TOKEN_BITS))
                if keys[slot] >= 0:
                    for index in range(len(_HALF_LIVES)):
                        column = index * ATTRIBUTE_SLOTS + tokens[mention] % ATTRIBUTE_SLOTS
                        share = profile[slot, index] / totals[index]
                        shares[user, place, column] += 4 * weights[mention] * share
