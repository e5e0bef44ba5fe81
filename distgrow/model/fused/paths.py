"""Sums and products over the rows on items' paths, with no copy of those rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.jit.compiling import kernel
from distgrow.jit.simd import load, rows_of, store, total, zeros
from distgrow.jit.softmax import Array


def path_sums(tops: Tensor, top: Array, vectors: Tensor, places: Array) -> Tensor:
    arguments = tops, top.astype(np.int64), vectors, np.ascontiguousarray(places)
    return _Sums.apply(*arguments) if torch.is_grad_enabled() else _summed(*arguments)


def path_logits(queries: Tensor, vectors: Tensor, places: Array) -> Tensor:
    return _Logits.apply(queries.contiguous(), vectors, np.ascontiguousarray(places))


def _summed(tops: Tensor, top: Array, vectors: Tensor, places: Array) -> Tensor:
    precision = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    out = torch.empty(len(top), vectors.shape[1], dtype=precision)
    _sums(rows_of(tops.detach()), top, rows_of(vectors), places, rows_of(out))
    return out


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tops: Tensor, top: Array, vectors: Tensor, places: Array) -> Tensor:
        ctx.paths, ctx.shapes = (top, places), (tops.shape, vectors.shape)
        return _summed(tops, top, vectors, places)

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor, None, Tensor, None]:
        of_tops, of_vectors = map(torch.zeros, ctx.shapes)
        _sums_gradient(rows_of(of_out.contiguous()), *ctx.paths, rows_of(of_tops), rows_of(of_vectors))
        return of_tops, None, of_vectors, None


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, vectors: Tensor, places: Array) -> Tensor:
        ctx.save_for_backward(queries, vectors)
        ctx.places, out = places, torch.empty(len(queries))
        _logits(rows_of(queries), rows_of(vectors), places, out.numpy())
        return out

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, vectors = ctx.saved_tensors
        of_queries, of_vectors = torch.empty_like(queries), torch.zeros_like(vectors)
        inputs = rows_of(queries), rows_of(vectors), ctx.places, of_out.contiguous().numpy()
        _logits_gradient(*inputs, rows_of(of_queries), rows_of(of_vectors))
        return of_queries, of_vectors, None


@kernel
def _sums(tops: Array, top: Array, vectors: Array, places: Array, out: Array) -> None:
    for n in range(len(top)):
        x = load(tops, top[n])
        for level in range(places.shape[1]):
            x += load(vectors, places[n, level])
        store(out, n, x)


@kernel
def _sums_gradient(of_out: Array, top: Array, places: Array, of_tops: Array, of_vectors: Array) -> None:
    for n in range(len(top)):
        g = load(of_out, n)
        store(of_tops, top[n], load(of_tops, top[n]) + g)
        for level in range(places.shape[1]):
            store(of_vectors, places[n, level], load(of_vectors, places[n, level]) + g)


@kernel
def _logits(queries: Array, vectors: Array, places: Array, out: Array) -> None:
    levels = places.shape[1]
    for n in range(len(out)):
        products = zeros(vectors)
        for level in range(levels):
            products += load(queries, n * levels + level) * load(vectors, places[n, level])
        out[n] = total(products)


@kernel
def _logits_gradient(
    queries: Array, vectors: Array, places: Array, of_out: Array, of_queries: Array, of_vectors: Array
) -> None:
    levels = places.shape[1]
    for n in range(len(of_out)):
        for level in range(levels):
            query, place = n * levels + level, places[n, level]
            store(of_queries, query, load(vectors, place) * of_out[n])
            store(of_vectors, place, load(of_vectors, place) + load(queries, query) * of_out[n])
