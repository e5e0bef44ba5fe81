"""The paper written out with dense matrices, one target at a time. Everything fast is held against this."""

import numpy as np
import torch
import torch.nn.functional as F

from distgrow.data import noise
from distgrow.fading.schedule import retention
from distgrow.model.heads import RatioHead


def fading_matrix(cluster, mu):
    """E[y, x] = μ(y) where x and y share a cluster."""
    cluster = torch.as_tensor(cluster)
    return torch.where(cluster[:, None] == cluster[None, :], mu[:, None], 0)


def transition(fading, keep):
    """Equations 6 and 7."""
    return keep * torch.eye(len(fading), dtype=fading.dtype) + (1 - keep) * fading


def score_entropy(fading, alpha, target, faded, log_ratios):
    """Equations 3, 4 and 10, per unit of β."""
    p = transition(fading, alpha)[:, target]
    rate = (fading - torch.eye(len(fading), dtype=fading.dtype))[faded]
    ratio = p / p[faded]
    terms = log_ratios.exp() - ratio * log_ratios + ratio * (ratio.clamp_min(1e-300).log() - 1)
    return (rate * terms)[torch.arange(len(fading)) != faded].sum()


def reverse_step(fading, keep, faded, log_ratios):
    """Equation 19, with the inverse taken numerically."""
    forward = transition(fading, keep)
    weights = forward[faded] * (torch.linalg.inv(forward) @ log_ratios.exp()).clamp_min(0)
    return weights / weights.sum()


class Dense:
    """A one-worker network's function, from a plain copy of its table that autograd can follow."""

    def __init__(self, network):
        self.network = network
        self.tree = network.tree
        self.head = network.head
        self.has_ratios = isinstance(network.head, RatioHead)
        self.weight = network.table.shard.weight.clone().requires_grad_()
        if self.has_ratios:
            self.logits = self.head.replacement.logits.clone().requires_grad_()

    def path(self, item):
        """The item's top cluster, and its rows from there down."""
        row = int(np.flatnonzero(self.tree.item == item)[0])
        rows = []
        while row >= 0:
            rows.insert(0, row)
            row = int(self.tree.parent[self.tree.group[row]])
        return int(self.tree.top[self.tree.group[rows[0]]]), rows

    def embed(self, items):
        share = self.network.settings.model.cluster_input
        paths = [self.path(item) for item in np.ravel(items)]
        vectors = [share * self.network.top[top] + self.weight[rows].sum(0) for top, rows in paths]
        return torch.stack(vectors).view(*np.shape(items), -1)

    def user(self, history):
        items = np.array(history[-self.network.settings.model.history :])[None]
        return self.network.encoder(self.embed(items), np.zeros_like(items))[0, -1]

    def siblings(self, row):
        return np.flatnonzero(self.tree.group == self.tree.group[row])

    def log_softmaxes(self, user, item):
        """log P(item) for the consistent head, log P(its cluster) for the ratio head."""
        top, rows = self.path(item)
        queries = self.head.queries(user).view(-1, len(user))
        total = (self.network.top @ queries[0] + self.head.top_bias).log_softmax(0)[top]
        for row, query in zip(rows, queries[1:], strict=False):
            others = self.siblings(row)
            logits = self.weight[others] @ query + torch.from_numpy(np.log1p(self.tree.count[others]))
            total = total + logits.log_softmax(0)[row - others[0]]
        return total

    def log_ratios(self, rows, faded, t, user):
        """Of a cluster's `rows`, against the one in the place `faded`."""
        t = torch.as_tensor(t)
        scores = self.weight[rows] @ self.head.mlp(self.weight[rows[faded]], t, user)
        if self.tree.item[rows[faded]] < 0 and self.head.settings.offset:
            alpha, _ = retention(t.double(), self.head.settings)
            fading = fading_matrix(np.zeros(len(rows)), self.initial_mu(rows))
            p = transition(fading, alpha)[:, :-1].mean(1)
            scores = scores + (p[0] / p[faded]).log()
        return scores.masked_fill(torch.arange(len(rows)) == faded, 0).double()

    def initial_mu(self, rows):
        share = 0 if self.head.settings.kind == "pointwise" else self.head.settings.item_share
        items = len(rows) - 1
        return torch.tensor([share / items] * items + [1 - share]).double()

    def fading(self, rows):
        return fading_matrix(np.zeros(len(rows)), self.logits[rows].double().softmax(0))

    def entropy(self, user, row, t, faded_row):
        """One target's score entropy, with the factor of one that carries the draw's gradient to μ."""
        cluster = self.siblings(row)
        target = row - cluster[0]
        faded = faded_row - cluster[0]
        alpha, beta = retention(torch.tensor(t).double(), self.head.settings)
        fading = self.fading(cluster)
        chance = transition(fading, alpha)[faded, target]
        entropy = score_entropy(fading, alpha, target, faded, self.log_ratios(cluster, faded, t, user))
        return beta * entropy * chance / chance.detach()

    def loss(self, batch):
        is_real = batch.weight > 0
        users = self.network.encoder(self.embed(batch.item), batch.segments, batch.keys)[is_real]
        targets = batch.target[is_real]
        weights = batch.weight[is_real].tolist()
        total = 0
        for weight, user, item in zip(weights, users, targets, strict=True):
            total = total - weight * self.log_softmaxes(user, item)
        if not self.has_ratios:
            return total
        rows = self.tree.row[targets].astype(np.int64)
        draws = self.head.fade(rows, batch.keys[is_real], batch.step)
        for n, weight in enumerate(weights):
            user = self.head.mlp.non_preference if draws.is_anonymous[n] else users[n]
            entropy = self.entropy(user, rows[n], draws.t[n], draws.faded_rows[n])
            total = total + weight * float(draws.importance[n]) * entropy
        return total

    def grown(self, user, rows, key):
        """Algorithm 2 or its expected result in one cluster, with the network's own random numbers."""
        settings = self.head.settings
        fading = self.fading(rows)
        times = torch.linspace(1, 0, settings.steps + 1)
        if settings.ranking == "expected":
            times -= 0.5 / settings.steps
        alphas, betas = retention(times.double(), settings)
        chain_key = noise.mix(key + np.uint64(self.tree.group[rows[0]]), 0)
        p = fading[:, 0]
        estimate = 0
        for step in range(settings.steps):
            faded = int((p.cumsum(0) <= noise.uniform(chain_key, step)[0]).sum())
            personal = self.log_ratios(rows, faded, times[step], user)
            impersonal = self.log_ratios(rows, faded, times[step], self.head.mlp.non_preference)
            guided = settings.guidance * personal + (1 - settings.guidance) * impersonal
            if settings.ranking == "chain":
                p = reverse_step(fading, alphas[step] / alphas[step + 1], faded, guided)
            else:
                unfaded = torch.linalg.inv(transition(fading, alphas[step])) @ guided.softmax(0)
                estimate += alphas[step] ** 2 * betas[step] * unfaded
        return p if settings.ranking == "chain" else F.normalize(estimate.clamp_min(0), p=1, dim=0)

    @torch.no_grad()
    def probabilities(self, history):
        """Of every item."""
        user = self.user(history)
        p = torch.stack([self.log_softmaxes(user, item) for item in range(len(self.tree.row))]).double().exp()
        if self.has_ratios:
            key = noise.mix(np.array([history[-1] + (len(history) << 32)]), self.network.settings.seed)
            within = torch.zeros(len(self.tree.item), dtype=torch.float64)
            for group in np.unique(self.tree.group[self.tree.row]):
                rows = np.flatnonzero(self.tree.group == group)
                within[rows] = self.grown(user, rows, key)
            p *= within[self.tree.row]
        return p.numpy()


def block_softmax(weight, bias, queries, skip, start, size, scale):
    """What the kernels compute: log-sum-exps, mean rows and the gradient of Σ scale·lse."""
    weight = weight.double().requires_grad_()
    rows = np.arange(len(weight))
    is_inside = (rows >= start[:, None]) & (rows < (start + size)[:, None]) & (rows != skip[:, None])
    logits = F.linear(queries.double(), weight, bias.double())
    logits = logits.masked_fill(~torch.from_numpy(is_inside), -torch.inf)
    lse = logits.logsumexp(1)
    (lse * scale).sum().backward()
    return lse.detach().float(), (logits.softmax(1) @ weight).detach().float(), weight.grad.float()
