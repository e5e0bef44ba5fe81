"""Both forward processes against their whole transition matrices, written out from the definitions."""

import itertools
import math

import numpy as np
import pytest
import torch

from distgrow.config import RerankSettings
from distgrow.data import noise
from distgrow.rerank import cycles
from distgrow.rerank.layout import Layout
from distgrow.rerank.operation import operation_of

STEPS = 6


def process(name, beta, steps=STEPS):
    return operation_of(RerankSettings(operation=name, beta=beta, steps=steps))


def matrix(name, length, size, beta):
    """All lists [states, length], the logged one's number among them, and Q [states, states]."""
    if name == "permutation":
        states = np.array(list(itertools.permutations(range(size))))
    else:
        states = np.array(list(itertools.product(range(size), repeat=length)))
    changed = (states[:, None] != states).sum(2)
    if size == 1:
        q = np.ones((1, 1))
    elif name == "permutation":
        q = np.select([changed == 0, changed == 2], [1 - beta, beta / math.comb(length, 2)])
    else:
        q = (1 - beta) ** (length - changed) * (beta / (size - 1)) ** changed
    logged = states.tolist().index(list(range(length)))
    return states, logged, q


def side_by_side(states, size):
    """A layout of these lists, padded for a longer one that comes last, and their arrangements."""
    count, length = states.shape
    shown = torch.tensor([length] * count + [length + 1])
    sizes = torch.tensor([size] * count + [size + 2])
    layout = Layout.of(shown, sizes)
    noisy = layout.start
    noisy[:-1, 0, :length] = torch.from_numpy(states)
    return layout, noisy


def over_lists(name, layout, noisy, options, states):
    """Weights of options [lists, choices, options] as weights of whole lists [R_t, r]."""
    length = states.shape[1]
    if name == "token":
        return np.prod([options[:-1, at, states[:, at]].numpy() for at in range(length)], 0)
    swaps = torch.arange(-1, layout.swaps.shape[1]).expand(len(noisy), -1)
    reached = layout.swapped(noisy, swaps)[:-1, :, None, :length].numpy()
    return np.einsum("no,nor->nr", options[:-1, 0].numpy(), (reached == states).all(3))


SHAPES = [("permutation", length, length) for length in range(1, 6)]
SHAPES += [("token", length, size) for length, size in [(1, 1), (1, 4), (2, 2), (2, 5), (3, 4), (4, 4)]]
CASES = [(*shape, beta) for shape in SHAPES for beta in (0.1, 0.5)]
CASES.append(("token", 5, 5, 0.3))


@pytest.mark.parametrize("name, length, size, beta", CASES)
def test_transitions_and_posteriors_equal_brute_force(name, length, size, beta):
    states, logged, q = matrix(name, length, size, beta)
    operation = process(name, beta)
    layout, noisy = side_by_side(states, size)
    transitions = over_lists(name, layout, noisy, operation.step(layout, noisy), states)
    assert np.abs(transitions - q.T).max() < 1e-6

    last_step = 2 if len(q) > 1000 else STEPS
    before = np.eye(1, len(q), logged)[0]
    for t in range(1, last_step + 1):
        now = before @ q
        is_reached = now > 0
        posterior = operation.posterior(layout, noisy, torch.full((len(noisy),), t))
        found = over_lists(name, layout, noisy, posterior, states)[is_reached]
        expected = (q.T * before)[is_reached] / now[is_reached, None]
        assert np.abs(found - expected).max() < 1e-5
        before = now


@pytest.mark.parametrize("length", range(1, 6))
def test_the_table_of_cycle_types_equals_the_matrix_powers_and_tends_to_uniform(length):
    states, logged, q = matrix("permutation", length, length, 0.3)
    keys = cycles.keys_around(states, *np.triu_indices(length, 1))[:, :1].T
    for t in (0, 1, 2, 5, 150):
        found = cycles.chance(keys, np.array([length]), np.array([t]), 0.3, 150)[0]
        assert found == pytest.approx(np.linalg.matrix_power(q, t)[logged])
    assert found == pytest.approx(1 / math.factorial(length))


@pytest.mark.parametrize("name, length, size", [("permutation", 4, 4), ("token", 2, 4)])
@pytest.mark.parametrize("t", [1, 3, 60])
def test_draws_follow_the_process_and_end_up_uniform(name, length, size, t):
    draws = 10_000
    states, logged, q = matrix(name, length, size, 0.3)
    layout, _ = side_by_side(states[[logged] * draws], size)
    steps = torch.tensor([t] * draws + [61])  # the longer list beside them goes on for longer
    noisy = process(name, 0.3).corrupt(layout, steps, noise.mix(np.arange(draws + 1), 0))
    shares = (noisy[:-1, :, :length].numpy() == states).all(2).mean(0)
    expected = np.full(len(q), 1 / len(q)) if t == 60 else np.linalg.matrix_power(q, t)[logged]
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected / draws)).all()


def test_a_swaps_gain_is_the_difference_of_the_two_sums():
    layout = Layout.of(shown=torch.tensor([3, 4]), size=torch.tensor([6, 4]))
    affinity = torch.randn(2, 1, 4, 6, generator=torch.Generator().manual_seed(0))
    before = torch.tensor([[[4, 0, 5, 2, 1, 3]], [[3, 1, 0, 2, 4, 5]]])

    def total(arrangement, number):
        positions = torch.arange(layout.shown[number])
        return affinity[number, 0, positions, arrangement[number, 0, positions]].sum()

    gains = layout.gains(affinity, before)
    allowed = layout.allowed(layout.size)
    assert allowed.sum(1).tolist() == [3 + 3 * 3, 6]
    for number, swap in allowed.nonzero().tolist():
        after = layout.swapped(before, torch.full((2, 1), swap))
        expected = total(after, number) - total(before, number)
        assert abs(gains[number, 0, swap] - expected) < 1e-5
