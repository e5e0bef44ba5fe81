"""Small ragged lists, and an untrained reranker for them."""

import numpy as np
import pyarrow as pa

from distgrow.config import filled, requested
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.distributed.communicator import Communicator
from distgrow.rerank.defaults import choose
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel
from distgrow.rerank.vocabulary import Vocabulary

# How many candidates each list shows, and how many it has.
SHAPES = [(1, 1), (2, 2), (1, 3), (3, 3), (3, 6), (5, 5), (4, 7), (6, 6), (2, 5), (4, 4), (5, 7)]


def rows(shapes=SHAPES, seed=0, items=30):
    rng = np.random.default_rng(seed)
    result = []
    for number, (shown, size) in enumerate(shapes):
        for place, item in enumerate(rng.permutation(items)[:size]):
            row = {
                "list": number,
                "position": place + 1 if place < shown else None,
                "item": int(item),
                "feedback": int(rng.random() < 0.4),
                "user": f"u{number % 5 + seed}",
                "query": number % 3 + seed,
                "score": rng.normal(),
            }
            result.append(row)
    return result


def log(**columns):
    return prepare(ReadRequest(pa.table(columns)))


def history():
    rng = np.random.default_rng(1)
    return log(user=[f"u{user}" for user in rng.integers(4, size=60)], item=rng.integers(35, size=60))


def lists(given_rows=None):
    return Lists.of(pa.Table.from_pylist(given_rows or rows()), history())


def reranker(training, changes=None, comm=None):
    asked = requested({"model.dim": 8} | (changes or {}))
    settings = filled(asked, choose(asked, training))
    vocabulary = Vocabulary.of(training)
    network = DCDRModel(settings, vocabulary.tree(len(training)), comm or Communicator())
    network.initialise()
    return network, Inputs(training, vocabulary, settings)
