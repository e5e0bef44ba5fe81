"""Balanced, nested k-means over the catalog, with FAISS."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import faiss
import numpy as np

from distgrow import caller_state
from distgrow.data.arrays import distinct, offsets_of

SLACK = 2.0  # a cluster closes at this multiple of the mean mass
_GPU_ITEMS = 100_000  # setting up a GPU index takes longer than a smaller k-means


def mass_of(counts: np.ndarray) -> np.ndarray:
    """Balancing this minimises the expected size of a target's cluster: popular items get small ones."""
    return np.sqrt(counts + 1.0)


@contextmanager
def _safe_threads() -> Iterator[None]:
    """FAISS has an OpenMP pool of its own, whose threads a fork lacks."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1 if caller_state.is_forked() else before)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def partition(
    vectors: np.ndarray, counts: np.ndarray, sizes: Iterable[int], seed: int, gpu: bool
) -> np.ndarray:
    """Each item's cluster at each level [items, depth]. Each level has exactly its size's clusters."""
    mass, levels = mass_of(counts), [np.zeros(len(vectors), np.int64)]
    for clusters in sizes:
        _, order, members_of = distinct(levels[-1])
        children = apportion(clusters, np.bincount(levels[-1], mass), members_of)
        labels = np.repeat(offsets_of(children)[:-1], members_of)[np.argsort(order)]
        for members, count in zip(np.split(order, np.cumsum(members_of)[:-1]), children, strict=True):
            if count > 1:
                family = vectors[members], mass[members]
                labels[members] += assign(*family, centroids_of(*family, int(count), seed, gpu))
        levels.append(labels)
    return np.stack(levels[1:], axis=1)


def apportion(total: int, mass: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Share `total` in proportion to mass, each share between 1 and `most`."""
    shares = np.clip((mass / mass.sum() * (total - len(mass))).astype(np.int64) + 1, 1, most)
    while (left := total - shares.sum()) > 0:
        roomy = np.flatnonzero(shares < most)
        shares[roomy[np.argsort(shares[roomy] / mass[roomy], kind="stable")[:left]]] += 1
    return shares


@_safe_threads()
def centroids_of(vectors: np.ndarray, mass: np.ndarray, clusters: int, seed: int, gpu: bool) -> np.ndarray:
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        clusters,
        niter=10,
        spherical=True,
        seed=seed,
        gpu=gpu and len(vectors) > _GPU_ITEMS and faiss.get_num_gpus() > 0,
        min_points_per_centroid=1,
        max_points_per_centroid=256,
    )
    kmeans.train(vectors, weights=mass.astype(np.float32))
    return np.asarray(kmeans.centroids)


@_safe_threads()
def assign(vectors: np.ndarray, mass: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Items go to their nearest open centroid, the closest first. Those turned away try again.

    No cluster stays empty.
    """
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
    for empty in np.flatnonzero(np.bincount(labels, minlength=len(centroids)) == 0):
        largest = np.flatnonzero(labels == np.bincount(labels).argmax())
        labels[largest[: len(largest) // 2]] = empty
    return labels
