"""Partition a run's catalog, from its training events alone."""

import numpy as np
from torch import Tensor

from distgrow.catalog.factors import cooccurrence_factors
from distgrow.catalog.partition import partition
from distgrow.catalog.start import starting_vectors
from distgrow.catalog.tree import Tree
from distgrow.config import Settings, chosen
from distgrow.data.histories import Histories
from distgrow.fading.weights import has_negative


def build_catalog(training: Histories, items: int, settings: Settings) -> tuple[Tree, Tensor]:
    """The tree, and the vectors that its nodes start from."""
    counts = np.bincount(training.events(), minlength=items)
    width, gpu = max(64, chosen(settings.model.dim)), settings.train.device != "cpu"
    factors = cooccurrence_factors(training, items, width, settings.seed)
    clustered = factors
    if settings.fading.partition == "random":
        clustered = np.random.default_rng(settings.seed).permutation(factors)
    labels = partition(clustered, counts, chosen(settings.fading.rank), settings.seed, gpu)
    tree = Tree.of(labels, counts, negative=settings.model.head == "ratio" and has_negative(settings.fading))
    return tree, starting_vectors(tree, factors)
