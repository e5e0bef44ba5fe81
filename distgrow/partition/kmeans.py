"""Balanced, nested k-means over item vectors, with FAISS."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import faiss
import numpy as np

from distgrow import caller_state
from distgrow.data.arrays import distinct, offsets_of

_CAPACITY = 2.0  # a cluster closes at this multiple of the mean mass
_MIN_GPU_ITEMS = 100_000  # setting up a GPU index takes longer than a smaller k-means


def mass_of(counts: np.ndarray) -> np.ndarray:
    """Each item's weight in the balance, given its number of events.

    Clusters of equal mass minimise the expected size of a target's cluster: popular items get small ones.
    """
    return np.sqrt(counts + 1.0)


@contextmanager
def fork_safe_threads() -> Iterator[None]:
    """FAISS has an OpenMP pool of its own, whose threads a forked process lacks."""
    threads = faiss.omp_get_max_threads()
    if caller_state.is_forked():
        faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(threads)


def nested_labels(
    vectors: np.ndarray, counts: np.ndarray, level_sizes: Iterable[int], seed: int, gpu: bool
) -> np.ndarray:
    """Each item's cluster at each level [items, levels]. Level n has exactly `level_sizes[n]` clusters.

    `vectors` is [items, width] and `counts` [items]. Each level splits the clusters of the one before it.
    """
    mass = mass_of(counts)
    parent_labels = np.zeros(len(vectors), np.int64)
    levels = []
    for level_size in level_sizes:
        _, by_parent, parent_sizes = distinct(parent_labels)
        child_counts = apportion(level_size, np.bincount(parent_labels, mass), parent_sizes)
        first_child = offsets_of(child_counts)
        labels = first_child[parent_labels]
        members_of_parents = np.split(by_parent, np.cumsum(parent_sizes)[:-1])
        for members, children in zip(members_of_parents, child_counts, strict=True):
            if children > 1:
                member_vectors = vectors[members]
                centroids = fit_centroids(member_vectors, mass[members], int(children), seed, gpu)
                labels[members] += assign(member_vectors, mass[members], centroids)
        levels.append(labels)
        parent_labels = labels
    return np.stack(levels, axis=1)


def apportion(total: int, mass: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Whole shares [n] of `total`, in proportion to `mass` [n], each between 1 and its limit."""
    proportional = mass / mass.sum() * (total - len(mass))
    shares = np.clip(proportional.astype(np.int64) + 1, 1, limits)
    while shares.sum() < total:
        # What is left goes to those that have the least for their mass.
        below_limit = np.flatnonzero(shares < limits)
        neediest = below_limit[np.argsort(shares[below_limit] / mass[below_limit], kind="stable")]
        shares[neediest[: total - shares.sum()]] += 1
    return shares


@fork_safe_threads()
def fit_centroids(vectors: np.ndarray, mass: np.ndarray, clusters: int, seed: int, gpu: bool) -> np.ndarray:
    """Unit centroids [clusters, width] of `vectors` [items, width], which are weighted by `mass` [items]."""
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        clusters,
        niter=10,
        spherical=True,
        seed=seed,
        gpu=gpu and len(vectors) > _MIN_GPU_ITEMS and faiss.get_num_gpus() > 0,
        min_points_per_centroid=1,
        max_points_per_centroid=256,
    )
    kmeans.train(vectors, weights=mass.astype(np.float32))
    return np.asarray(kmeans.centroids)


@fork_safe_threads()
def assign(vectors: np.ndarray, mass: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Each item's cluster [items], such that none is far above the mean mass and none is empty.

    Items apply to the nearest centroid that has capacity left, which admits the closest first. Those that
    are turned away apply again.
    """
    clusters = len(centroids)
    capacity = np.full(clusters, _CAPACITY * mass.sum() / clusters)
    labels = np.empty(len(vectors), np.int64)
    waiting = np.arange(len(vectors))
    while len(waiting):
        open_clusters = np.flatnonzero(capacity > 0)
        similarity, nearest = faiss.knn(
            vectors[waiting], centroids[open_clusters], 1, faiss.METRIC_INNER_PRODUCT
        )

        # Sort the items into a queue for each cluster, the closest first.
        closest_first = np.argsort(-similarity[:, 0])
        queue_clusters, by_queue, queue_sizes = distinct(open_clusters[nearest[closest_first, 0]])
        waiting = waiting[closest_first[by_queue]]
        choice = np.repeat(queue_clusters, queue_sizes)

        mass_before = np.cumsum(mass[waiting]) - mass[waiting]
        mass_before_queue = np.repeat(mass_before[offsets_of(queue_sizes)[:-1]], queue_sizes)
        is_admitted = mass_before - mass_before_queue < capacity[choice]
        labels[waiting[is_admitted]] = choice[is_admitted]
        capacity -= np.bincount(choice[is_admitted], mass[waiting[is_admitted]], minlength=clusters)
        waiting = waiting[~is_admitted]
    _fill_empty_clusters(labels, clusters)
    return labels


def _fill_empty_clusters(labels: np.ndarray, clusters: int) -> None:
    """Each takes half of the items of the largest cluster, in place."""
    for empty in np.flatnonzero(np.bincount(labels, minlength=clusters) == 0):
        members = np.flatnonzero(labels == np.bincount(labels).argmax())
        labels[members[: len(members) // 2]] = empty
