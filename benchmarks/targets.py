"""The project's goals, each as a figure worked out from the results."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.pages import Results, table


class Goal(NamedTuple):
    what: str
    value: float
    form: str
    goal: float
    at_most: bool = False

    def row(self) -> tuple[str, ...]:
        met = self.value <= self.goal if self.at_most else self.value >= self.goal
        goal = ("≤ " if self.at_most else "≥ ") + self.form.format(self.goal)
        return self.what, self.form.format(self.value), goal, "met" if met else "**missed**"


def goal_table(goals: Iterable[Goal]) -> str:
    return table(["Measure", "Result", "Goal", ""], (goal.row() for goal in goals))


def best(result: Results) -> dict[str, float]:
    return max(result["curve"], key=lambda point: point["valid_ndcg"])


def sooner(ours: Results, peer: Results) -> float:
    """When the peer's validation NDCG@10 peaks, over when distgrow's first equals that. Zero for never."""
    peak = best(peer)
    reached = (point["seconds"] for point in ours["curve"] if point["valid_ndcg"] >= peak["valid_ndcg"])
    return peak["seconds"] / next(reached, math.inf)


def useful_flops(results: Results) -> float:
    return results["brunch/flops"]["per_target"] * results["brunch/distgrow"]["targets_per_second"]


def goals(results: Results) -> Iterator[Goal]:
    machine, two, serving = results["machine"], results["brunch/two-workers"], results["brunch/serving"]
    rectools, scaling = results["brunch/rectools-128"], results["brunch/scaling"]

    beauty = results["beauty/two-workers"]["test"]["network"]["ndcg@10"]
    yield Goal("Beauty, leave-one-out, two workers: test NDCG@10", beauty, "{:.4f}", 0.054)
    yield Goal(
        "Brunch, one epoch, RecTools' size, two workers: test NDCG@10",
        two["test"]["network"]["ndcg@10"],
        "{:.4f}",
        0.165,
    )
    speed = two["targets_per_second"] / rectools["targets_per_second"]
    yield Goal("That run's targets/s over RecTools SASRec's (128 negatives)", speed, "{:.0f}x", 8)
    yield Goal("That run's peak memory, all processes (PSS)", two["peak_pss_gib"], "{:.1f} GiB", 4, True)
    overhead = (two["seconds"] - two["stages"]["training"]) / machine["bare_start_seconds"]
    yield Goal("That run's time outside training, over a bare start-up", overhead, "{:.2f}x", 2, True)

    for task, peer, whose, goal in (
        ("brunch", results["brunch/best-peer"]["peer"], "the best installed peer's 30-minute", 30),
        ("brunch", "baseline", "the sampled softmax's best", 4),
        ("brunch", "baseline-wide", "the width-128 sampled softmax's best", 4),
        ("beauty", "rectools", "RecTools' best", 5),
    ):
        ratio = sooner(results[f"{task}/distgrow"], results[f"{task}/{peer}"])
        yield Goal(f"{task.title()}: sooner to {whose} accuracy", ratio, "{:.1f}x", goal)
    for rank, goal in (("rank 1", 5), ("rank r", 200)):
        for work, key in (("training", "targets_per_second"), ("ranking", "users_per_second")):
            ratio = results[f"catalogs/ratio, {rank}"][key] / results["catalogs/dense"][key]
            yield Goal(f"`ratio` head at {rank} over the dense version, {work}", ratio, "{:,.1f}x", goal)

    for key, what in (
        ("network", "Top-10 for all Brunch users over RecTools' users/s"),
        ("python", "The same with the transition memory"),
    ):
        yield Goal(
            what, serving[f"{key}_users_per_second"] / rectools["recommend_users_per_second"], "{:.0f}x", 50
        )
    single = serving["dense_pass_seconds"] / serving["single_seconds"]
    yield Goal("One user's top-10, with the memory: sooner than one dense pass", single, "{:.1f}x", 10)
    share = useful_flops(results) / machine["matmul_flops"]
    yield Goal("Useful FLOP/s of a Brunch step over the bf16 matrix-multiply rate", share, "{:.0%}", 0.6)
    yield Goal("Two one-core workers over one", scaling["two"] / scaling["one"], "{:.2f}x", 1.7)
    yield Goal(
        "Or: over two independent runs together", scaling["two"] / scaling["independent"], "{:.0%}", 0.9
    )
    start = machine["help_seconds"] / machine["pyarrow_seconds"]
    yield Goal("`distgrow --help` over `import pyarrow`", start, "{:.2f}x", 1, True)
