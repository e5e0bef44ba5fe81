"""The paper written out with dense matrices, one target at a time. Everything fast is held against this."""

import numpy as np
import torch
import torch.nn.functional as F

from distgrow.data import noise
from distgrow.fading.schedule import retention


def fading_matrix(cluster, mu):
    """E[y, x] = μ(y) where x and y share a cluster."""
    cluster = torch.as_tensor(cluster)
    return (cluster[:, None] == cluster[None, :]) * mu[:, None]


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
        self.network, self.tree, self.head = network, network.tree, network.ratio
        self.weight = network.table.shard.weight.clone().requires_grad_()
        self.logits = self.head.replacement.logits.clone().requires_grad_() if self.head else None

    def path(self, item):
        rows = [int(np.flatnonzero(self.tree.item == item)[0])]
        while (above := self.tree.parent[self.tree.group[rows[0]]]) >= 0:
            rows.insert(0, int(above))
        return int(self.tree.top[self.tree.group[rows[0]]]), rows

    def embed(self, items):
        paths, share = (
            [self.path(item) for item in np.ravel(items)],
            self.network.settings.model.cluster_input,
        )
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
        queries = self.network.queries(user).view(-1, len(user))
        total = (self.network.top @ queries[0] + self.network.top_bias).log_softmax(0)[top]
        for row, query in zip(rows, queries[1:], strict=False):
            others = self.siblings(row)
            logits = self.weight[others] @ query + torch.from_numpy(np.log1p(self.tree.count[others]))
            total = total + logits.log_softmax(0)[row - others[0]]
        return total

    def log_ratios(self, rows, faded, t, user):
        scores = self.weight[rows] @ self.head.query(self.weight[rows[faded]], torch.as_tensor(t), user)
        if self.tree.item[rows[faded]] < 0 and self.head.settings.offset:
            alpha, mu = retention(torch.as_tensor(t).double(), self.head.settings)[0], self.start_of_mu(rows)
            p = transition(fading_matrix(np.zeros(len(rows)), mu), alpha)[:, :-1].mean(1)
            scores = scores + (p[0] / p[faded]).log()
        return (scores * (torch.arange(len(rows)) != faded)).double()

    def start_of_mu(self, rows):
        share = 0 if self.head.settings.kind == "pointwise" else self.head.settings.item_share
        return torch.tensor([share / (len(rows) - 1)] * (len(rows) - 1) + [1 - share]).double()

    def fading(self, rows):
        return fading_matrix(np.zeros(len(rows)), self.logits[rows].double().softmax(0))

    def loss(self, batch):
        real = batch.weight > 0
        users = self.network.encoder(self.embed(batch.item), batch.user, batch.keys)[real]
        targets, weights = batch.target[real], batch.weight[real].tolist()
        total = -sum(
            w * self.log_softmaxes(u, item) for w, u, item in zip(weights, users, targets, strict=True)
        )
        if not self.head:
            return total
        rows = self.tree.row[targets].astype(np.int64)
        draws = self.head.fade(rows, batch.keys[real], batch.step)
        for weight, user, row, t, faded, anonymous, importance in zip(
            weights, users, rows, *draws, strict=True
        ):
            cluster = self.siblings(row)
            row, faded = row - cluster[0], faded - cluster[0]
            alpha, beta = retention(torch.tensor(t).double(), self.head.settings)
            ratios = self.log_ratios(cluster, faded, t, self.head.non_preference if anonymous else user)
            chance = transition(self.fading(cluster), alpha)[faded, row]
            entropy = score_entropy(self.fading(cluster), alpha, row, faded, ratios)
            total = total + weight * float(importance) * beta * entropy * chance / chance.detach()
        return total

    def grown(self, user, rows, key):
        """Algorithm 2 or its expected result in one cluster, with the network's own random numbers."""
        settings, fading = self.head.settings, self.fading(rows)
        times = torch.linspace(1, 0, settings.steps + 1)
        times -= (settings.ranking == "expected") * 0.5 / settings.steps
        (alphas, betas), p, estimate = retention(times.double(), settings), fading[:, 0], 0
        chain = noise.mix(key + np.uint64(self.tree.group[rows[0]]), 0)
        for step in range(settings.steps):
            faded = int((p.cumsum(0) <= noise.uniform(chain, step)[0]).sum())
            personal, plain = (
                self.log_ratios(rows, faded, times[step], u) for u in (user, self.head.non_preference)
            )
            guided = settings.guidance * personal + (1 - settings.guidance) * plain
            if settings.ranking == "chain":
                p = reverse_step(fading, alphas[step] / alphas[step + 1], faded, guided)
            else:
                undone = torch.linalg.inv(transition(fading, alphas[step])) @ guided.softmax(0)
                estimate += alphas[step] ** 2 * betas[step] * undone
        return p if settings.ranking == "chain" else F.normalize(estimate.clamp_min(0), p=1, dim=0)

    @torch.no_grad()
    def probabilities(self, history):
        """Of every item."""
        user, items = self.user(history), len(self.tree.row)
        p = torch.stack([self.log_softmaxes(user, item) for item in range(items)]).double().exp()
        if self.head:
            key = noise.mix(np.array([history[-1] + (len(history) << 32)]), self.network.settings.seed)
            within = torch.zeros(len(self.tree.item), dtype=torch.float64)
            for group in np.unique(self.tree.group[self.tree.row]):
                rows = np.flatnonzero(self.tree.group == group)
                within[rows] = self.grown(user, rows, key)
            p *= within[self.tree.row]
        return p.numpy()


def block_softmax(weight, bias, queries, skip, start, size, scale):
    """What the kernels compute: log-sum-exps, mean rows and the gradient of Σ scale·lse."""
    weight, rows = weight.double().requires_grad_(), np.arange(len(weight))
    inside = (rows >= start[:, None]) & (rows < (start + size)[:, None]) & (rows != skip[:, None])
    logits = F.linear(queries.double(), weight, bias.double()).masked_fill(
        ~torch.from_numpy(inside), -torch.inf
    )
    lse = logits.logsumexp(1)
    (lse * scale).sum().backward()
    return lse.detach().float(), (logits.softmax(1) @ weight).detach().float(), weight.grad.float()
