"""Balanced, nested k-means over the catalog, with FAISS."""

import math

import faiss
import numpy as np

from distgrow.data.arrays import distinct, offsets_of

WIDEST_LEVEL = 256  # more clusters than this are nested
SLACK = 2.0  # a cluster closes at this multiple of the mean mass
POPULARITY = 0.5


def level_sizes(rank: int) -> list[int]:
    """How many clusters each level has, ending with r."""
    depth = max(1, math.ceil(math.log(rank, WIDEST_LEVEL) - 1e-9))
    return [round(rank ** (level / depth)) for level in range(1, depth + 1)]


def partition(vectors: np.ndarray, counts: np.ndarray, rank: int, seed: int, gpu: bool) -> np.ndarray:
    """Each item's cluster at each level [items, depth]. The last level has exactly `rank` clusters.

    Clusters are balanced by the square root of their items' counts, which minimises the expected size of a
    target's cluster: popular items get small ones.
    """
    mass = (counts + 1.0) ** POPULARITY
    gpu = gpu and faiss.get_num_gpus() > 0
    levels = [np.zeros(len(vectors), np.int64)]
    for clusters in level_sizes(rank):
        _, order, sizes = distinct(levels[-1])
        children = _apportion(clusters, np.bincount(levels[-1], mass), sizes)
        labels = np.empty_like(levels[-1])
        families = np.split(order, np.cumsum(sizes)[:-1])
        for members, count, first in zip(families, children, offsets_of(children), strict=False):
            # Setting up a GPU index takes longer than a small k-means.
            on_gpu = gpu and (len(families) == 1 or len(members) > 100_000)
            labels[members] = first + _split(vectors[members], mass[members], int(count), seed, on_gpu)
        levels.append(labels)
    return np.stack(levels[1:], axis=1)


def _apportion(total: int, mass: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Share `total` in proportion to mass, each share between 1 and `most`."""
    shares = np.clip((mass / mass.sum() * (total - len(mass))).astype(np.int64) + 1, 1, most)
    while (left := total - shares.sum()) > 0:
        roomy = np.flatnonzero(shares < most)
        shares[roomy[np.argsort(shares[roomy] / mass[roomy], kind="stable")[:left]]] += 1
    return shares


def _split(vectors: np.ndarray, mass: np.ndarray, clusters: int, seed: int, gpu: bool) -> np.ndarray:
    if clusters == 1:
        return np.zeros(len(vectors), np.int64)
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        clusters,
        niter=10,
        spherical=True,
        seed=seed,
        gpu=gpu,
        min_points_per_centroid=1,
        max_points_per_centroid=256,
    )
    kmeans.train(vectors, weights=mass.astype(np.float32))
    labels = _assign(vectors, mass, np.asarray(kmeans.centroids))
    for empty in np.flatnonzero(np.bincount(labels, minlength=clusters) == 0):
        largest = np.flatnonzero(labels == np.bincount(labels).argmax())
        labels[largest[: len(largest) // 2]] = empty
    return labels


def _assign(vectors: np.ndarray, mass: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Items go to their nearest open centroid, the closest first. Those turned away try again."""
    room = np.full(len(centroids), SLACK * mass.sum() / len(centroids))
    labels, waiting = np.empty(len(vectors), np.int64), np.arange(len(vectors))
    while len(waiting):
        available = np.flatnonzero(room > 0)
        similarity, nearest = faiss.knn(vectors[waiting], centroids[available], 1, faiss.METRIC_INNER_PRODUCT)
        closest = np.argsort(-similarity[:, 0])
        wanted, order, sizes = distinct(available[nearest[closest, 0]])
        waiting, choice = waiting[closest[order]], np.repeat(wanted, sizes)
        ahead = np.cumsum(mass[waiting]) - mass[waiting]
        admitted = ahead - np.repeat(ahead[offsets_of(sizes)[:-1]], sizes) < room[choice]
        labels[waiting[admitted]] = choice[admitted]
        room -= np.bincount(choice[admitted], mass[waiting[admitted]], len(room))
        waiting = waiting[~admitted]
    return labels
