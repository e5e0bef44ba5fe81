"""Figures that are worked out from several results of the main suite."""

import numpy as np

from benchmarks.pages import Results


def best(result: Results) -> dict[str, float]:
    """The point of a learning curve with the highest validation NDCG@10."""
    return max(result["curve"], key=lambda point: point["valid_ndcg"])


def sooner(ours: Results, peer: Results) -> float:
    """The time of the peer's best validation NDCG@10, over the time when distgrow first equals it, or 0."""
    peak = best(peer)
    for point in ours["curve"]:
        if point["valid_ndcg"] >= peak["valid_ndcg"]:
            return peak["seconds"] / point["seconds"]
    return 0.0


def sooner_on_gpu(race: Results) -> float:
    """The time in which the sampled softmax would equal distgrow's score, over distgrow's time.

    It is interpolated between whole runs. Beyond the longest it stays at that run's, so it never overstates.
    """
    ours = race["distgrow"]
    scores = [run["ndcg"] for run in race["baseline"]]
    seconds = [run["seconds"] for run in race["baseline"]]
    return float(np.interp(ours["ndcg"], scores, seconds, left=0)) / ours["seconds"]


def useful_flops(results: Results) -> float:
    """The FLOP/s of training on Brunch."""
    return results["brunch/flops"]["per_target"] * results["brunch/distgrow"]["targets_per_second"]
