"""What the page says of each run. The template escapes all of it, and the page has no script."""

import base64
import io
from importlib.resources import files as package_files
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from distgrow.data.arrays import containing, largest
from distgrow.data.split import cases
from distgrow.retrieval.recommender import Recommender
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state

_CLUSTERS, _USERS, _SHOWN = 12, 6, 6
_METRICS = ("ndcg@10", "hr@10", "mrr@10")


def describe(name: str, run: Run, report: dict[str, Any]) -> dict[str, Any]:
    model, events = Recommender(run), run.event_log.read()[0]
    rows = (
        {"PreferGrow": report}
        | ({"network alone": report["network"]} if report["memory"] else {})
        | report["baselines"]
    )
    return {
        "name": name,
        "report": report,
        "rows": rows,
        "state": read_state(run),
        "counts": run.data.counts(),
        "task": (run.fingerprint, run.split.test.tobytes(), report["keep_seen"]),
        "settings": run.settings.flat(),
        # A step that was trained again after a fault counts once.
        "loss": {e["step"]: e["loss"] for e in events if e["event"] == "progress"},
        "validation": {e["step"]: e["metrics"]["ndcg@10"] for e in events if e["event"] == "validation"},
        "tree": run.tree,
        "clusters": _clusters(run),
        "samples": _samples(model),
    }


def _clusters(run: Run) -> list[dict[str, Any]]:
    tree, leaves = run.tree, np.flatnonzero(run.tree.level == run.tree.depth - 1)
    found = []
    for group in leaves[largest(tree.events[leaves], _CLUSTERS)]:
        rows = tree.rows_of(np.array([group]))
        rows = rows[tree.item[rows] >= 0]
        best = run.data.item_ids.take(tree.item[rows[largest(tree.count[rows], _SHOWN)]]).to_pylist()
        found.append(
            {"size": len(rows), "share": tree.events[group] / tree.events[leaves].sum(), "best": best}
        )
    return found


def _samples(model: Recommender) -> list[dict[str, Any]]:
    """Test events, so that the page can say what really came next."""
    data, test = model.run.data, model.run.split.test
    places = np.sort(np.random.default_rng(0).choice(test, min(_USERS, len(test)), replace=False))
    (histories, targets), name = cases(data, places), lambda items: data.item_ids.take(items).to_pylist()
    lists = model.rank(model.ranker(None, None), histories, min(_SHOWN, len(data.items)), None)[0]
    users = data.user_ids.take(containing(data.offsets, places)).to_pylist()
    return [
        {
            "user": user,
            "history": name(histories[n : n + 1].events()[-_SHOWN:]),
            "listed": name(lists[n][lists[n] >= 0]),
            "next": following,
        }
        for n, (user, following) in enumerate(zip(users, name(targets), strict=True))
    ]


def _image(figure: Figure) -> str:
    """In an `img`, where an SVG can do nothing but be seen."""
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()


def _curves(runs: list[dict[str, Any]]) -> str:
    figure = Figure((10, 3.4), layout="constrained")
    for axes, key, title in zip(
        figure.subplots(1, 2),
        ("loss", "validation"),
        ("Training loss", "Validation NDCG@10 of the network"),
        strict=True,
    ):
        for run in runs:
            steps = sorted(run[key])
            steps = steps[:: -(-len(steps) // 1000) or 1]
            axes.plot(steps, [run[key][step] for step in steps], marker="." if key == "validation" else None)
        axes.set(title=title, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
    return _image(figure)


def _sizes(run: dict[str, Any]) -> str:
    tree, figure = run["tree"], Figure((3.6, 3), layout="constrained")
    axes = figure.subplots()
    axes.hist(tree.size[tree.level == tree.depth - 1], bins=min(30, tree.clusters), color="0.55")
    axes.set(xlabel="items in a cluster", ylabel="clusters")
    axes.spines[["top", "right"]].set_visible(False)
    return _image(figure)


def render(runs: list[dict[str, Any]]) -> str:
    text = package_files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(text)
    differing = [key for key in runs[0]["settings"] if len({run["settings"][key] for run in runs}) > 1]
    return template.render(
        runs=runs,
        metrics=_METRICS,
        most=max(row["ndcg@10"] for run in runs for row in run["rows"].values()) or 1,
        comparable=len({run["task"] for run in runs}) == 1,
        differing=differing,
        curves=_curves(runs),
        sizes=list(map(_sizes, runs)),
    )
