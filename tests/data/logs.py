"""What the tests of reading share."""

import numpy as np

from distgrow.data.preparing import ReadRequest, prepare


def read(log, **options):
    return prepare(ReadRequest(log, **options))


def by_user(data):
    items = np.split(np.array(data.item_ids.take(data.item).to_pylist(), object), data.offsets[1:-1])
    return dict(zip(data.user_ids.to_pylist(), map(list, items), strict=True))


def sequences(log, **options):
    return by_user(read(log, **options))
