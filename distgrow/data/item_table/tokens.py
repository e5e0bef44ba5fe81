"""An item table's values as weighted tokens, and the tokens as one vector for each item."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgrow.data import noise
from distgrow.data.arrays import chunk_slices, offsets_of, ranges, stable_order
from distgrow.data.item_table import kinds, values
from distgrow.data.prepared import ATTRIBUTE_SLOTS, Attributes, TableColumn
from distgrow.host_memory import large_array

MOST_TOKENS = 48  # of an item
DESCRIPTION_WIDTH = 128
_FINE_IN_COARSE = 4  # bins
_CHUNK_ITEMS = 1 << 16
_PROJECTED_ITEMS = 1 << 9  # at a time, so that their signs stay in the cache


class _Tokens(NamedTuple):
    """The tokens of a chunk of items, in the order of item and token."""

    item: np.ndarray  # counted from the chunk's first
    column: np.ndarray
    token: np.ndarray

    def take(self, which: np.ndarray) -> "_Tokens":
        return _Tokens(self.item[which], self.column[which], self.token[which])


def item_columns(
    cells: Mapping[str, pa.Array], columns: Mapping[str, TableColumn], items: int
) -> dict[str, pa.Array]:
    """`tokens`, `token_weights` and `description`, or nothing if no token tells items apart."""
    if not columns:
        return {}
    spans = list(chunk_slices(items, _CHUNK_ITEMS))
    chunks = [_tokens_of({name: cells[name][span] for name in columns}, columns) for span in spans]
    vocabulary, holders = np.unique(np.concatenate([chunk.token for chunk in chunks]), return_counts=True)
    described = sum(np.count_nonzero(np.bincount(chunk.item)) for chunk in chunks)
    # A token of one item links it to no other, and a token of all has no weight.
    idf = np.where(holders > 1, np.log(described / holders), 0)
    if not idf.any():
        return {}

    weighted = [_weighted(chunk, idf[np.searchsorted(vocabulary, chunk.token)]) for chunk in chunks]
    lengths = [
        np.bincount(chunk.item, minlength=span.stop - span.start)
        for (chunk, _), span in zip(weighted, spans, strict=True)
    ]
    attributes = Attributes(
        offsets_of(np.concatenate(lengths)),
        np.concatenate([chunk.token for chunk, _ in weighted]),
        np.concatenate([weights for _, weights in weighted]),
    )
    return {
        "tokens": pa.LargeListArray.from_arrays(attributes.offsets, attributes.tokens),
        "token_weights": pa.LargeListArray.from_arrays(attributes.offsets, attributes.weights),
        "description": pa.FixedSizeListArray.from_arrays(projected(attributes).ravel(), DESCRIPTION_WIDTH),
    }


def _tokens_of(cells: Mapping[str, pa.Array], columns: Mapping[str, TableColumn]) -> _Tokens:
    """Each item's distinct tokens."""
    parts = []
    for number, (name, column) in enumerate(columns.items()):
        item, value_codes = _value_codes(cells[name], column)
        hashes = noise.mix(value_codes.astype(np.uint64) | np.uint64(zlib.crc32(name.encode()) << 32), 0)
        hashes = hashes.astype(np.uint32)
        token = hashes - hashes % ATTRIBUTE_SLOTS + column["slot"]
        parts.append(_Tokens(item.astype(np.int32), np.full(len(item), number, np.int16), token))
    tokens = _Tokens(*map(np.concatenate, zip(*parts, strict=True)))
    _, firsts = np.unique((tokens.item.astype(np.int64) << 32) | tokens.token, return_index=True)
    return tokens.take(firsts)


def _value_codes(cells: pa.Array, column: TableColumn) -> tuple[np.ndarray, np.ndarray]:
    """For each value in the cells: its row, and a number below 2³² that stands for it in every table."""
    encoded = cells.dictionary_encode()  # most columns have few distinct cells, so each is split once
    cell_of_value, codes = _codes_of_distinct(encoded.dictionary, column)
    sizes = np.bincount(cell_of_value, minlength=len(encoded.dictionary))
    rows = np.flatnonzero(encoded.is_valid().to_numpy(zero_copy_only=False))
    cell = encoded.indices.drop_null().to_numpy()
    return np.repeat(rows, sizes[cell]), codes[ranges(offsets_of(sizes)[cell], sizes[cell])]


def _codes_of_distinct(cells: pa.Array, column: TableColumn) -> tuple[np.ndarray, np.ndarray]:
    is_text = column["kind"] == kinds.TEXT
    found = values.words(cells) if is_text else values.categories(cells, column["separator"])
    if column["kind"] != kinds.NUMBER:
        encoded = found.text.dictionary_encode()
        checksums = [zlib.crc32(value) for value in encoded.dictionary.cast(pa.large_binary()).to_pylist()]
        return found.row, np.array(checksums, np.uint32)[encoded.indices.to_numpy()]

    # Near numbers share their fine bin, and those a little further apart still share their coarse one.
    numbers = values.numbers(found.text)
    is_number = np.isfinite(numbers)
    fine = np.searchsorted(column["edges"], numbers[is_number])
    coarse = kinds.FINE_BINS + fine // _FINE_IN_COARSE
    return np.repeat(found.row[is_number], 2), np.column_stack([fine, coarse]).ravel()


def _weighted(tokens: _Tokens, idf: np.ndarray) -> tuple[_Tokens, np.ndarray]:
    """The tokens that stay, with the weight idf / √(the item's tokens in that column)."""
    stays = np.flatnonzero(idf > 0)
    stays = stays[_within_limit(tokens.take(stays), idf[stays])]
    tokens = tokens.take(stays)
    cell = _cell_of(tokens)
    return tokens, (idf[stays] / np.sqrt(np.bincount(cell)[cell])).astype(np.float32)


def _within_limit(tokens: _Tokens, idf: np.ndarray) -> np.ndarray:
    """A mask of `MOST_TOKENS` an item. The columns take turns, and each gives its rarest tokens first."""
    stays = np.ones(len(idf), bool)
    crowded = np.flatnonzero(np.bincount(tokens.item)[tokens.item] > MOST_TOKENS)
    tokens = tokens.take(crowded)
    rarest_first = np.argsort(-idf[crowded], kind="stable")
    turn = _rank_in_group(_cell_of(tokens), rarest_first)
    by_turn = rarest_first[stable_order(turn[rarest_first])]
    stays[crowded] = _rank_in_group(tokens.item, by_turn) < MOST_TOKENS
    return stays


def _cell_of(tokens: _Tokens) -> np.ndarray:
    """A number for each pair of an item and a column."""
    return tokens.item * (int(tokens.column.max(initial=0)) + 1) + tokens.column


def _rank_in_group(group: np.ndarray, order: np.ndarray) -> np.ndarray:
    """How many of its own group come before each element in `order`."""
    sizes = np.bincount(group)
    rank = np.empty(len(group), np.int64)
    rank[order[stable_order(group[order])]] = ranges(np.zeros_like(sizes), sizes)
    return rank


def projected(attributes: Attributes) -> np.ndarray:
    """[items, DESCRIPTION_WIDTH] in fp16: Σ weight · signs(token), scaled to length one, or zero."""
    items = len(attributes.offsets) - 1
    result = large_array(items * DESCRIPTION_WIDTH, np.float16).reshape(items, DESCRIPTION_WIDTH)
    all_lengths = np.diff(attributes.offsets)
    for span in chunk_slices(items, _PROJECTED_ITEMS):
        place = np.arange(all_lengths[span].max())
        is_token = place < all_lengths[span, None]  # [items, places]
        index = np.where(is_token, attributes.offsets[span, None] + place, 0)
        weights = attributes.weights[index] * is_token
        sums = (weights[:, None] @ _signs(attributes.tokens[index]))[:, 0]
        result[span] = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-30)
    return result


def _signs(tokens: np.ndarray) -> np.ndarray:
    """[..., DESCRIPTION_WIDTH] of ±1, which follow from each token alone."""
    words = np.arange(DESCRIPTION_WIDTH // 64, dtype=np.uint64) << 32
    bits = np.unpackbits(noise.mix(tokens[..., None] | words, 0).view(np.uint8), axis=-1)
    return (bits.view(np.int8) * 2 - 1).astype(np.float32)
