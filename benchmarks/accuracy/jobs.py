"""Which models the accuracy suite trains, on which data."""

from dataclasses import dataclass, field

from benchmarks.tasks import WEEK_BEFORE_THE_END

AMAZON = ("beauty", "toys", "sports")
SEEDS = (0, 1, 2)
VARIANTS = ("hybrid", "adaptive")  # of PreferGrow, which jobs/paper/ has presets for

LEAVE_ONE_OUT = {"data.split": "leave-one-out"}
FULL_SOFTMAX = LEAVE_ONE_OUT | {"fading.rank": 1, "model.memory": False}
PAPERS_SPLIT = {"data.split": "given", "data.keep_seen": True, "model.history": 10}
FOUR_EPOCHS = {"train.epochs": 4, "model.memory": False}
# What the ablations start from.
PREFERGROW = FULL_SOFTMAX | {
    "model.head": "ratio",
    "fading.kind": "hybrid",
    "model.history": 10,
    "train.table_lr": 0.15,
    "train.table_decay": 0.4,
}
ABLATIONS = {
    "hybrid": {},
    "pointwise": {"fading.kind": "pointwise"},
    "pairwise": {"fading.kind": "pairwise"},
    "adaptive": {"fading.kind": "adaptive"},
    "hybrid, no offset": {"fading.offset": False},
    "pointwise, no offset": {"fading.kind": "pointwise", "fading.offset": False},
    "no non-preference user": {"fading.non_preference": 0},
    "rank 16": {"fading.rank": 16},
    "rank 64": {"fading.rank": 64},
    "rank 256": {"fading.rank": 256},
    "rank 64, random partition": {"fading.rank": 64, "fading.partition": "random"},
    "rank 64, plain draws": {"fading.rank": 64, "fading.draws": "plain"},
    "rank 64, curriculum": {"fading.rank": 64, "fading.curriculum": 500},
    "rank 64, pointwise": {"fading.rank": 64, "fading.kind": "pointwise"},
}
# These settings change no weight, so one trained model is ranked under each of them.
RANKINGS = ("chain", "expected")
RANKING_CHANGES = {f"w = {guidance}": {"guidance": guidance} for guidance in (0, 1, 2, 5, 10)}
RANKING_CHANGES |= {f"{steps} steps": {"steps": steps} for steps in (1, 2, 5, 10, 20, 50)}


@dataclass(frozen=True)
class TrainingJob:
    """One run of distgrow."""

    data: str
    settings: dict[str, object] = field(default_factory=dict)
    preset: str | None = None  # a file in jobs/, without `.yaml`


@dataclass(frozen=True)
class PeerJob:
    """One run of RecTools on a GPU."""

    seconds: int
    settings: dict[str, object]


_RECTOOLS = {"dim": 128, "windows": True, "decay": True, "fused_adam": True, "bf16": True, "device": "cuda"}
_ON_ML_1M = _RECTOOLS | {"history": 200, "loss": "softmax"}
_ON_BRUNCH = _RECTOOLS | {"dropout": 0.0, "batch_size": 512}
PEERS = {
    "brunch-week-esasrec": PeerJob(50, _ON_BRUNCH | {"model": "esasrec", "lr": 4e-3}),
    "ml-1m-esasrec": PeerJob(125, _ON_ML_1M | {"model": "esasrec", "lr": 3e-3}),
    "ml-1m-hstu": PeerJob(125, _ON_ML_1M | {"model": "hstu", "lr": 4e-3, "dropout": 0.1}),
}


def training_jobs() -> dict[str, TrainingJob]:
    """By their names, most of which have the form `protocol/data-seed`."""
    jobs = {
        "leave-one-out/brunch-0": TrainingJob("brunch", LEAVE_ONE_OUT),
        "accurate/brunch-0": TrainingJob("brunch", LEAVE_ONE_OUT, preset="accurate"),
        "time/brunch-0": TrainingJob("brunch", {"data.split_at": WEEK_BEFORE_THE_END, "data.ties": "order"}),
        "leave-one-out/ml-1m-0": TrainingJob("ml-1m", LEAVE_ONE_OUT),
        "full-softmax/beauty-0": TrainingJob("beauty", FULL_SOFTMAX),
        "full-softmax/ml-1m-short": TrainingJob("ml-1m", FULL_SOFTMAX | FOUR_EPOCHS),
        "rank-r/ml-1m-short": TrainingJob("ml-1m", LEAVE_ONE_OUT | FOUR_EPOCHS),
    }
    for seed in SEEDS:
        for data in AMAZON:
            jobs[f"leave-one-out/{data}-{seed}"] = TrainingJob(data, LEAVE_ONE_OUT | {"seed": seed})
            jobs[f"papers-split/{data}-{seed}"] = TrainingJob(data, PAPERS_SPLIT | {"seed": seed})
    for variant in VARIANTS:
        for data in AMAZON:
            preset = f"paper/{variant}-{data}"
            jobs[f"{variant}/{data}-0"] = TrainingJob(data, {"data.split": "given"}, preset)
    for name, changes in ABLATIONS.items():
        jobs[f"ablation/{name}"] = TrainingJob("beauty", PREFERGROW | changes)
    return jobs
