"""What the project aims for, beside what was measured. The suites print this, and no page holds it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.comparisons import sooner, sooner_on_gpu, useful_flops
from benchmarks.pages import Results, table


class Goal(NamedTuple):
    """A measured figure, and the bound that it should reach."""

    what: str
    value: float
    form: str  # the format of both numbers
    goal: float
    at_most: bool = False

    def row(self) -> tuple[str, ...]:
        sign = "≤" if self.at_most else "≥"
        is_met = self.value <= self.goal if self.at_most else self.value >= self.goal
        verdict = "met" if is_met else "missed"
        return self.what, self.form.format(self.value), f"{sign} {self.form.format(self.goal)}", verdict


def goal_table(goals: Iterable[Goal]) -> str:
    return table(["Measure", "Result", "Goal", ""], (goal.row() for goal in goals))


def _two_workers(results: Results) -> Iterator[Goal]:
    beauty = results["beauty/two-workers"]
    yield Goal("Beauty, two workers: test NDCG@10", beauty["test"]["network"]["ndcg@10"], "{:.4f}", 0.054)

    brunch = results["brunch/two-workers"]
    ndcg = brunch["test"]["network"]["ndcg@10"]
    speed = brunch["targets_per_second"] / results["brunch/rectools-128"]["targets_per_second"]
    outside_training = brunch["seconds"] - brunch["stages"]["training"]
    overhead = outside_training / results["machine"]["bare_start_seconds"]
    yield Goal("Brunch, small model, two workers: test NDCG@10", ndcg, "{:.4f}", 0.165)
    yield Goal("Its targets/s, over RecTools SASRec's", speed, "{:.0f}x", 8)
    yield Goal("Its peak memory", brunch["peak_pss_gib"], "{:.1f} GiB", 4, at_most=True)
    yield Goal("Its time outside training, over a bare start-up", overhead, "{:.2f}x", 2, at_most=True)

    rates = results["brunch/scaling"]
    yield Goal("Two one-core workers, over one", rates["two"] / rates["one"], "{:.2f}x", 1.7)
    yield Goal("The same, over two separate runs", rates["two"] / rates["independent"], "{:.0%}", 0.9)


def _training(results: Results) -> Iterator[Goal]:
    best_peer = results["brunch/best-peer"]["peer"]
    for task, peer, whose, goal in (
        ("brunch", best_peer, "the best installed peer's 30-minute", 30),
        ("brunch", "baseline", "the sampled softmax's best", 4),
        ("brunch", "baseline-wide", "the width-128 sampled softmax's best", 4),
        ("beauty", "rectools", "RecTools' best", 5),
    ):
        ratio = sooner(results[f"{task}/distgrow"], results[f"{task}/{peer}"])
        yield Goal(f"{task.title()}: sooner to {whose} accuracy", ratio, "{:.1f}x", goal)
    for rank, goal in (("rank 1", 5), ("rank r", 200)):
        for work, key in (("training", "targets_per_second"), ("ranking", "users_per_second")):
            ratio = results[f"catalogs/ratio, {rank}"][key] / results["catalogs/dense"][key]
            yield Goal(f"PreferGrow at {rank}, over the dense stand-in: {work}", ratio, "{:,.1f}x", goal)
    share = useful_flops(results) / results["machine"]["matmul_flops"]
    yield Goal("Useful FLOP/s on Brunch, over the bf16 matrix-multiply rate", share, "{:.0%}", 0.6)


def _recommending(results: Results) -> Iterator[Goal]:
    ours = results["brunch/serving"]
    rectools = results["brunch/rectools-128"]["recommend_users_per_second"]
    network = ours["network_users_per_second"] / rectools
    whole = ours["python_users_per_second"] / rectools
    single = ours["dense_pass_seconds"] / ours["single_seconds"]
    yield Goal("The network's users/s on Brunch, over RecTools'", network, "{:.0f}x", 50)
    yield Goal("The same with the transition memory", whole, "{:.0f}x", 50)
    yield Goal("One user's top-10: sooner than scoring every item", single, "{:.1f}x", 10)


def _gpu(figures: Results) -> Iterator[Goal]:
    rates = figures["targets_per_second"]
    yield Goal("Triton's kernels, over the roofline", figures["kernels"]["share"], "{:.0%}", 0.5)
    yield Goal(
        "A million items on a GPU, over a full softmax", rates["triton"] / rates["dense"], "{:.0f}x", 10
    )
    yield Goal(
        "Brunch on a GPU: sooner than the sampled softmax", sooner_on_gpu(figures["race"]), "{:.1f}x", 2
    )


def goals(results: Results) -> Iterator[Goal]:
    """Those of the main suite."""
    yield from _two_workers(results)
    yield from _training(results)
    yield from _recommending(results)
    start = results["machine"]["help_seconds"] / results["machine"]["pyarrow_seconds"]
    yield Goal("`distgrow --help`, over `import pyarrow`", start, "{:.2f}x", 1, at_most=True)
    if "gpu" in results:
        yield from _gpu(results["gpu"])
