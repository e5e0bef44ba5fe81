import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distgrow.config import FadingSettings
from distgrow.fading.draws import draw_fading
from distgrow.fading.entropy import score_entropy, xlogx
from distgrow.fading.growing import grow
from distgrow.fading.schedule import retention
from distgrow.fading.weights import fading_weights
from tests import reference

KINDS = ("pointwise", "pairwise", "hybrid", "adaptive")
CLUSTER = torch.tensor([0, 0, 0, 0, 1, 1, 1])  # each ends with its ⊥
IS_ITEM = torch.tensor([1, 1, 1, 0, 1, 1, 0]).bool()
ITEMS = IS_ITEM.nonzero()[:, 0].tolist()
seeds = st.integers(0, 10**6)
chances = st.floats(0.01, 0.99)


def random(seed):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=len(CLUSTER)))


def log_ratios(seed, faded):
    """Random, but for that of x_t to itself."""
    return random(seed).masked_fill(torch.arange(len(CLUSTER)) == faded, 0)


def in_clusters(weights):
    """Normalised within each cluster."""
    return weights / ((CLUSTER[:, None] == CLUSTER).double() @ weights)


def weights_of(kind, seed=0):
    cluster_items = torch.tensor([3.0, 2.0]).double()[CLUSTER]
    mu = fading_weights(IS_ITEM, cluster_items, FadingSettings(kind=kind, item_share=0.8))
    return in_clusters(mu * random(seed + 1).exp()) if kind == "adaptive" else mu


def closed_form(mu, alpha, target, faded, s):
    inside = CLUSTER[target] == CLUSTER
    return score_entropy(
        alpha=torch.as_tensor(alpha, dtype=torch.float64),
        kept=torch.tensor(target == faded),
        mu_target=mu[target],
        mu_faded=mu[faded],
        target_ratio=s[..., target],
        total=s[..., inside].exp().sum(-1),
        mean_ratio=(mu * s)[..., inside].sum(-1),
        mu_log_mu=xlogx(mu[inside]).sum(),
    )


def reachable(mu, target):
    return [x for x in range(len(mu)) if CLUSTER[x] == CLUSTER[target] and (mu[x] > 0 or x == target)]


@pytest.mark.parametrize("kind", KINDS)
def test_fading_is_an_idempotent_stochastic_matrix(kind):
    fading = reference.fading_matrix(CLUSTER, weights_of(kind))
    torch.testing.assert_close(fading @ fading, fading)
    torch.testing.assert_close(fading.sum(0), torch.ones(7).double())


def test_the_settings_put_their_weight_where_the_paper_does():
    assert weights_of("pointwise").tolist() == [0, 0, 0, 1, 0, 0, 1]
    assert weights_of("pairwise").tolist() == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0, 0.5, 0.5, 0])
    assert weights_of("hybrid")[4:].tolist() == pytest.approx([0.4, 0.4, 0.2])


@pytest.mark.parametrize("schedule", ["geometric", "loglinear"])
def test_beta_is_the_rate_at_which_retention_falls(schedule):
    t = torch.linspace(0, 1, 11).double().requires_grad_()
    alpha, beta = retention(t, FadingSettings(schedule=schedule))
    torch.testing.assert_close(torch.autograd.grad(-alpha.log().sum(), t)[0], beta)
    assert alpha[0] > 0.998
    assert alpha[-1] < 0.0011


@pytest.mark.parametrize("kind", KINDS)
@given(seed=seeds, alpha=chances, target=st.sampled_from(ITEMS))
def test_closed_form_equals_the_sum_over_the_matrices(kind, seed, alpha, target):
    mu = weights_of(kind, seed)
    for faded in reachable(mu, target):
        s = log_ratios(seed, faded)
        expected = reference.score_entropy(reference.fading_matrix(CLUSTER, mu), alpha, target, faded, s)
        torch.testing.assert_close(closed_form(mu, alpha, target, faded, s), expected)


@given(seed=seeds, alpha=chances, target=st.sampled_from(ITEMS))
def test_sampled_gradient_of_a_learned_mu_is_that_of_the_sum_over_all_faded_items(seed, alpha, target):
    logits = random(seed + 1).requires_grad_()
    mu = in_clusters(logits.exp())
    fading = reference.fading_matrix(CLUSTER, mu)
    p = reference.transition(fading, alpha)[:, target]
    sampled = summed = 0
    for faded in reachable(mu, target):
        s = log_ratios(seed + faded, faded)
        sampled += p[faded].detach() * closed_form(mu, alpha, target, faded, s)
        summed += p[faded] * reference.score_entropy(fading, alpha, target, faded, s)
    (found,) = torch.autograd.grad(sampled, logits, retain_graph=True)
    (wanted,) = torch.autograd.grad(summed, logits)
    torch.testing.assert_close(found, wanted)


def step(mu, keep, faded, s):
    """One reverse step within the first cluster."""
    weights = grow(s[:4].exp(), mu[:4], torch.tensor([faded]), keep)
    return torch.cat([weights / weights.sum(), torch.zeros(3)])


@pytest.mark.parametrize("kind", KINDS)
@given(seed=seeds, keep=chances, faded=st.integers(0, 3))
def test_growing_equals_the_reverse_matrix(kind, seed, keep, faded):
    mu = weights_of(kind, seed)
    s = 2 * log_ratios(seed, faded)
    expected = reference.reverse_step(reference.fading_matrix(CLUSTER, mu), keep, faded, s)
    torch.testing.assert_close(step(mu, keep, faded, s), expected)


def consistent_ratios(p, mu, alpha, faded):
    marginal = alpha[..., None] * p + (1 - alpha[..., None]) * (reference.fading_matrix(CLUSTER, mu) @ p)
    return (marginal.clamp_min(1e-300) / marginal[..., faded, None]).log()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", ITEMS)
def test_consistent_score_entropy_and_the_prior_add_up_to_the_negative_log_likelihood(kind, target):
    mu = weights_of(kind)
    p = random(5).masked_fill(~IS_ITEM, -torch.inf).softmax(0)
    logit = torch.linspace(-25, 25, 2001).double()  # α = σ(logit), so β·dt = (1 − α)·dlogit
    alpha = logit.sigmoid()
    total = 0
    for faded in reachable(mu, target):
        chance = (1 - alpha) * mu[faded]
        if faded == target:
            chance = chance + alpha
        loss = closed_form(mu, alpha, target, faded, consistent_ratios(p, mu, alpha, faded))
        total += torch.trapezoid(chance * loss * (1 - alpha), logit)
    prior = -p[CLUSTER[target] == CLUSTER].sum().log()
    assert float(total + prior) == pytest.approx(float(-p[target].log()), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_consistent_chain_ends_in_the_distribution_that_gave_its_ratios(kind):
    mu = weights_of(kind)
    p = random(5).masked_fill(~IS_ITEM | (CLUSTER == 1), -torch.inf).softmax(0)
    alphas = torch.tensor([1e-9, 0.1, 0.4, 0.8, 1.0], dtype=torch.float64)
    marginal = mu.masked_fill(CLUSTER == 1, 0)
    for now, then in itertools.pairwise(alphas):
        moves = [x for x in range(4) if marginal[x] > 1e-200]
        marginal = sum(
            marginal[x] * step(mu, float(now / then), x, consistent_ratios(p, mu, now, x)) for x in moves
        )
    torch.testing.assert_close(marginal, p, atol=1e-6, rtol=0)


@pytest.mark.parametrize("draws", ["importance", "plain"])
@pytest.mark.parametrize("schedule", ["geometric", "loglinear"])
def test_weighted_draws_are_uniform_in_time_and_keep_the_target_with_chance_alpha(draws, schedule):
    settings = FadingSettings(draws=draws, schedule=schedule)
    uniform = np.random.default_rng(0).random((2, 10**6))
    t, kept, weight = draw_fading(*uniform, 0, settings)
    alpha = retention(torch.arange(0.0005, 1, 0.001), settings)[0].view(10, 100).mean(1).numpy()
    for chosen, wanted in ((kept, alpha), (~kept, 1 - alpha)):
        found = np.histogram(t[chosen], 10, (0, 1), weights=weight[chosen])[0] / 10**5
        np.testing.assert_allclose(found, wanted, rtol=0.05, atol=1e-3)


def test_a_curriculum_starts_with_the_late_times():
    settings = FadingSettings(curriculum=100)
    uniform = np.random.default_rng(0).random((2, 10**4))
    earliest = [draw_fading(*uniform, step, settings)[0].min() for step in (0, 50, 100)]
    assert earliest == pytest.approx([0.7, 0.35, 0], abs=0.01)
