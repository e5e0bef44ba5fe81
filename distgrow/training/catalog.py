"""Partition a run's catalog, from its training events alone."""

import numpy as np

from distgrow.catalog.factors import cooccurrence_factors
from distgrow.catalog.partition import partition
from distgrow.catalog.tree import Tree
from distgrow.config import Settings, chosen
from distgrow.data.histories import Histories
from distgrow.fading.weights import has_negative


def build_tree(training: Histories, items: int, settings: Settings) -> Tree:
    counts, rank = np.bincount(training.events(), minlength=items), chosen(settings.fading.rank)
    labels = np.zeros((items, 1), np.int64)
    if rank > 1:
        vectors = cooccurrence_factors(training, items, settings.seed)
        labels = partition(vectors, counts, rank, settings.seed, gpu=settings.train.device != "cpu")
    return Tree.of(labels, counts, negative=settings.model.head == "ratio" and has_negative(settings.fading))
