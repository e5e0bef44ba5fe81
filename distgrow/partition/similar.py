"""Each item's most similar items by what describes them, with FAISS."""

import math

import faiss
import numpy as np

from distgrow.data.arrays import chunk_slices
from distgrow.partition.item_features import centred_features, mean_feature
from distgrow.partition.kmeans import fork_safe_threads

_EXACT_ITEMS = 20_000  # more are searched by an inverted file
_LIST_ITEMS = 400  # in each of its lists
_MOST_LISTS = 1 << 14
_PROBED_LISTS = 4
_KMEANS_ROUNDS = 5
_TRAINING_ITEMS = 40  # for each list
_CHUNK_ITEMS = 1 << 16


def _inverted_file(width: int, lists: int) -> faiss.Index:
    index = faiss.IndexIVFFlat(faiss.IndexFlatIP(width), width, lists, faiss.METRIC_INNER_PRODUCT)
    index.cp.niter = _KMEANS_ROUNDS
    index.nprobe = _PROBED_LISTS
    return index


@fork_safe_threads()
def similar_items(features: np.ndarray, count: int) -> np.ndarray:
    """[items, count] by falling cosine of the centred `features`; −1 pads, and stands for the item itself."""
    mean = mean_feature(features)
    described = np.flatnonzero(features.any(1))
    width = features.shape[1]
    index: faiss.Index = faiss.IndexFlatIP(width)
    if len(described) > _EXACT_ITEMS:
        lists = min(_MOST_LISTS, math.ceil(len(described) / _LIST_ITEMS))
        index = _inverted_file(width, lists)
        sample = described[:: max(1, len(described) // (_TRAINING_ITEMS * lists))]
        index.train(centred_features(features, sample, mean).numpy())

    chunks = [described[chunk] for chunk in chunk_slices(len(described), _CHUNK_ITEMS)]
    for items in chunks:
        index.add(centred_features(features, items, mean).numpy())
    similar = np.full((len(features), count), -1, np.int32)
    for items in chunks:
        _, found = index.search(centred_features(features, items, mean).numpy(), count)
        is_other = (found >= 0) & (described[found] != items[:, None])
        similar[items] = np.where(is_other, described[found], -1)
    return similar
