"""Which items a model has met."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from distgrow.data.arrays import chunk_slices
from distgrow.data.histories import Histories
from distgrow.partition.tree import Tree


@dataclass(frozen=True)
class KnownItems:
    """The items that the network reads and lists: its catalog, or those of it that are in a mask.

    Any other item is *unknown*, as is every number beyond the catalog.
    """

    tree: Tree
    mask: np.ndarray | None = None  # [catalog]

    def contain(self, items: np.ndarray) -> np.ndarray:
        """Whether each of the items is known. −1 is not."""
        in_catalog = (items >= 0) & (items < len(self.tree.row))
        if self.mask is None:
            return in_catalog
        return in_catalog & self.mask[np.where(in_catalog, items, 0)]

    def or_none(self, items: np.ndarray) -> np.ndarray:
        """The items, with −1 for each unknown one."""
        return np.where(self.contain(items), items, -1)

    def events_of(self, histories: Histories) -> Histories:
        """The histories without the events of unknown items."""
        is_known = self.contain(histories.events())
        return histories if is_known.all() else histories.where(is_known)

    @cached_property
    def rows(self) -> np.ndarray:
        """[rows] whether a row is a known item, or lies above one."""
        if self.mask is None:
            return self.tree.everything
        rows = np.zeros(len(self.tree.item), bool)
        for chunk in chunk_slices(len(self.mask)):  # the paths of a whole catalog would outweigh a shard
            _, path_rows = self.tree.paths(chunk.start + np.flatnonzero(self.mask[chunk]))
            rows[path_rows] = True
        return rows

    def rows_among(self, allowed: np.ndarray) -> np.ndarray:
        """Those of `rows` that are in the mask `allowed`."""
        return allowed if self.mask is None else allowed & self.rows
