"""Random histories, and untrained models of a catalog that is larger than a shortlist."""

from dataclasses import replace

import numpy as np
import torch

from distgrow.config import requested
from distgrow.data.arrays import offsets_of, owners
from distgrow.data.histories import Histories
from distgrow.data.prepared import Attributes
from distgrow.data.schema import EventSchema, type_code
from distgrow.distributed.communicator import Communicator
from distgrow.model.known_items import KnownItems
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.similar import similar_items
from distgrow.partition.tree import Tree
from distgrow.rescoring.content import SIMILAR_ITEMS, Content
from distgrow.rescoring.recipe import Recipe, type_weights_of
from distgrow.retrieval import defaults
from tests import tiny

ITEMS = 400
BEYOND = 20  # items that a history may have, and the catalog lacks
VIEW = type_code("view")
BUY = type_code("buy")
SCHEMA = EventSchema(baskets=True, seconds_per_tick=0.5, target_types=(BUY,))
NOW = 500.0  # in seconds; no event is later
PACE = 80.0


def random_histories(seed, users=60, items=ITEMS):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 30, users)
    item = items * rng.random(lengths.sum()) ** 3
    return Histories.packed(item.astype(np.int32), lengths)


def timed_histories(seed, users=60, items=ITEMS):
    """With baskets, views and purchases. Many users start at the time at which the one before ends."""
    histories = random_histories(seed, users, items)
    rng = np.random.default_rng([seed, 1])
    events = len(histories.item)
    user = owners(histories.lengths)
    time = 100 * rng.integers(0, 11, events)
    time = time[np.lexsort([time, user])]
    time[user % 3 == 1] = 1000
    types = rng.choice(np.array([VIEW, BUY], np.uint32), events)
    return replace(histories, time=time, type=types, schema=SCHEMA)


def with_unknown_items(seed, users):
    """The first user has only items beyond the catalog, and the others have a few."""
    histories = timed_histories(seed, users)
    rng = np.random.default_rng([seed, 2])
    is_beyond = (owners(histories.lengths) == 0) | (rng.random(len(histories.item)) < 0.15)
    beyond = ITEMS + rng.integers(0, BEYOND, len(is_beyond))
    return replace(histories, item=np.where(is_beyond, beyond, histories.item).astype(np.int32))


def places_of(histories, user):
    return np.arange(histories.start[user], histories.stop[user])


def events_of(histories, user):
    return histories.item[places_of(histories, user)]


def visits_of(histories, user):
    """The number of each event's visit, from 0."""
    places = places_of(histories, user)
    if not histories.schema.baskets:
        return np.arange(len(places))
    return np.unique(histories.time[places], return_inverse=True)[1]


def content():
    rng = np.random.default_rng(3)
    vectors = rng.normal(size=(ITEMS, 6)).astype(np.float16)
    vectors[::7] = 0
    sizes = rng.integers(0, 4, ITEMS)
    tokens = np.concatenate([rng.choice(30, size, replace=False) for size in sizes]) * 143_165_571
    weights = rng.random(len(tokens), np.float32)
    attributes = Attributes(offsets_of(sizes), tokens.astype(np.uint32), weights)
    return Content(vectors, attributes, similar_items(vectors, SIMILAR_ITEMS))


def network(training, changes, comm=None, mask=None):
    """On a nested tree."""
    settings = defaults.resolve(requested({"model.dim": 12} | changes), training, ITEMS, None)
    cluster = np.arange(ITEMS) % 12
    counts = np.bincount(training.item, minlength=ITEMS)
    tree = Tree.of(np.stack([cluster % 3, cluster], 1), counts, settings.has_negative_rows)
    built = RetrievalModel(settings, tree, comm or Communicator(), KnownItems(tree, mask))
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(2 * ITEMS, 8, generator=generator) / 4
    built.initialise(lambda low, high: [(low, vectors[low:high])])
    if built.inputs.events is not None:
        built.inputs.events.data.copy_(torch.randn(built.inputs.events.shape, generator=generator) / 4)
    return built


def network_with_unknown_items(changes, comm=None):
    """Of `timed_histories(0)`. It does not know the items that have neither events nor a vector."""
    training = timed_histories(0)
    has_events = np.bincount(training.item, minlength=ITEMS) > 0
    return network(training, changes, comm, mask=has_events | (np.arange(ITEMS) % 7 > 0))


def with_counts_alone(changes, comm=None):
    """As runs from before the other sources have it."""
    training = random_histories(0)
    return tiny.mixture(network(training, changes, comm), training, Recipe())


def with_every_source(built):
    """For a `network_with_unknown_items`. This is a collective."""
    training = timed_histories(0)
    recipe = Recipe(PACE, history=True, trends=True, content=True, type_weights=type_weights_of(training))
    trending = np.unique(training.item)[::2]
    return tiny.mixture(built, training, recipe, NOW, trending=trending, content=content())
