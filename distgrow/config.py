"""Typed groups of settings. A setting left at `auto` is chosen from the data's size."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Generic, Literal, Never, Self, cast

from typing_extensions import TypeVar

from distgrow.errors import UserError

# The type of a setting that is left at `auto`. It is None in `RequestedSettings`. Plain `Settings` have none.
Auto = TypeVar("Auto", default=Never, covariant=True)


# Resuming a run, resuming a sweep, and `train --from`.
Occasion = Literal["resume", "sweep", "continue"]
_ALWAYS: tuple[Occasion, ...] = ("resume", "sweep", "continue")
_UNLESS_SWEPT: tuple[Occasion, ...] = ("resume", "continue")  # a sweep's trials are compared with each other
_CONTINUING: tuple[Occasion, ...] = ("continue",)  # the weights' meaning does not depend on it


@dataclass(frozen=True)
class Declaration:
    """What one setting means, and which values it takes."""

    default: Any  # None is `auto`
    about: str
    kind: type
    choices: tuple[str, ...]
    least: float
    most: float
    limit: int | None  # more would keep a step from ending; a stored run that has more still opens
    free_in: tuple[Occasion, ...]  # when it may differ from the stored value


def setting(
    default: Any,
    about: str,
    *,
    kind: type | None = None,
    choices: tuple[str, ...] = (),
    least: float = 0,
    most: float = math.inf,
    limit: int | None = None,
    free_in: tuple[Occasion, ...] = (),
) -> Any:
    """A dataclass field with its `Declaration`."""
    declaration = Declaration(default, about, kind or type(default), choices, least, most, limit, free_in)
    return field(default=default, metadata={"declaration": declaration})


@dataclass(frozen=True)
class DataSettings(Generic[Auto]):
    """`data.*`: what is held out, and what is ranked."""

    split: str = setting(
        "default",
        "What is held out.",
        choices=("default", "leave-one-out", "time", "user", "given"),
        free_in=_CONTINUING,
    )
    split_at: str | None = setting(
        None, "The moment of the `time` split; auto holds out a tenth.", kind=str, free_in=_CONTINUING
    )
    holdout: str | Auto = setting(
        None,
        "What the default split holds out: the log's end, or without real times some users' last visits.",
        kind=str,
        choices=("end", "last"),
        free_in=_CONTINUING,
    )
    catch_up: bool | Auto = setting(
        None,
        "Whether the model learns the held-out events after its test; auto does under the default split.",
        kind=bool,
        free_in=_CONTINUING,
    )
    ties: str | Auto = setting(
        None,
        "What a user's events with equal times are; auto is a basket, except in the papers' splits.",
        kind=str,
        choices=("basket", "order"),
    )
    target_types: str | None = setting(
        None, "The event types to predict, as `A,B`; auto is all.", kind=str, free_in=_CONTINUING
    )
    keep_seen: bool | Auto = setting(
        None, "Whether seen items may be recommended again.", kind=bool, free_in=_CONTINUING
    )


@dataclass(frozen=True)
class ModelSettings(Generic[Auto]):
    """`model.*`: the encoder and the head."""

    head: str = setting("consistent", "How items are scored.", choices=("consistent", "ratio"))
    encoder: str = setting("transformer", "The built-in encoder, or your own as `package.module:Class`.")
    dim: int | Auto = setting(None, "Width of the embeddings and the encoder.", kind=int, least=2, limit=2048)
    layers: int | Auto = setting(None, "Transformer blocks.", kind=int, least=1, limit=64)
    heads: int = setting(1, "Attention heads.", least=1)
    history: int | Auto = setting(
        None, "Events that the encoder looks back on.", kind=int, least=1, limit=4096
    )
    dropout: float | Auto = setting(None, "Dropout rate.", kind=float, most=0.95, free_in=_CONTINUING)
    convolution: int | Auto = setting(
        None, "Earlier events that are mixed into each input.", kind=int, most=8
    )
    cluster_input: float | Auto = setting(None, "Weight of an item's top cluster in its input.", kind=float)
    event_features: bool | Auto = setting(
        None, "Whether gaps, baskets and event types are inputs; auto is where the log has any.", kind=bool
    )
    memory: bool = setting(True, "Add the transition memory, if validation agrees.", free_in=_UNLESS_SWEPT)

    @property
    def partition_width(self: ModelSettings) -> int:
        """Of the vectors that k-means clusters and that the table's rows start from."""
        return max(64, self.dim)


@dataclass(frozen=True)
class FadingSettings(Generic[Auto]):
    """`fading.*`: the partition, and the diffusion of the `ratio` head."""

    rank: int | Auto = setting(None, "Number of item clusters, r.", kind=int, least=1)
    partition: str = setting("kmeans", "How items are put in clusters.", choices=("kmeans", "random"))
    kind: str | Auto = setting(
        None, "What replaces a faded item.", kind=str, choices=("pointwise", "pairwise", "hybrid", "adaptive")
    )
    item_share: float = setting(0.99, "λ: the items' share of a hybrid or adaptive fading.", most=1)
    schedule: str = setting("geometric", "How fast preference fades.", choices=("geometric", "loglinear"))
    sigma_min: float = setting(0.001, "−log α at t = 0 (geometric); α at t = 1 (log-linear).", least=1e-6)
    sigma_max: float = setting(10.0, "−log α at t = 1 (geometric).", most=50)
    draws: str = setting(
        "importance",
        "How t and x_t are drawn; the expected loss is the same.",
        choices=("importance", "plain"),
    )
    offset: bool | Auto = setting(None, "Give ratios against ⊥ their known scale.", kind=bool)
    curriculum: int = setting(0, "Steps over which training spreads from the late times to all.")
    non_preference: float = setting(0.1, "p: share of targets trained without their user.", most=1)
    guidance: float = setting(1.0, "w: personalisation strength; 1 is none.", free_in=_CONTINUING)
    steps: int = setting(20, "Steps of the growing chain.", least=1, limit=1000, free_in=_CONTINUING)
    ranking: str = setting(
        "expected",
        "Rank by the chain's expected result, or by one random path.",
        choices=("expected", "chain"),
        free_in=_CONTINUING,
    )

    @property
    def mass_on_items(self) -> float:
        """λ: how much of a cluster's fading weight lies on its items. The rest lies on ⊥."""
        return {"pointwise": 0.0, "pairwise": 1.0}.get(str(self.kind), self.item_share)

    @property
    def has_negative(self) -> bool:
        return self.mass_on_items < 1


@dataclass(frozen=True)
class TableSettings(Generic[Auto]):
    """`table.*`: how the item table is stored."""

    format: str | Auto = setting(
        None,
        "Of the item table; bf16 is rounded at random.",
        kind=str,
        choices=("fp32", "bf16"),
        free_in=_UNLESS_SWEPT,
    )
    place: str = setting(
        "auto",
        "Where a shard lies; auto is the GPU if it has room, or else host memory.",
        choices=("auto", "device", "host", "disk"),
        free_in=_ALWAYS,
    )


@dataclass(frozen=True)
class RerankSettings(Generic[Auto]):
    """`rerank.*`: DCDR's process, search and inputs."""

    operation: str | Auto = setting(
        None,
        "The forward process; auto is token where some candidates are not shown.",
        kind=str,
        choices=("permutation", "token"),
    )
    beta: float = setting(0.3, "β: the chance of a change in one forward step.", least=0.01, most=0.5)
    steps: int | Auto = setting(
        None, "Steps of the forward process, and most steps of the search.", kind=int, least=1, most=20
    )
    beam: int = setting(
        4, "K: the lists that the search keeps at each step.", least=1, limit=1024, free_in=_UNLESS_SWEPT
    )
    lessons: int = setting(
        4, "Swaps of each training list that the evaluator scores for the denoiser.", limit=256
    )
    positive: float | None = setting(
        None, "The least feedback that counts as positive; auto is any above 0.", kind=float
    )
    split: str = setting("random", "Which lists are held out to validate.", choices=("random", "last"))
    length: int | Auto = setting(
        None, "Positions that have an embedding of their own.", kind=int, least=1, limit=100_000
    )
    use_rank: bool | Auto = setting(None, "Whether an item's starting position is an input.", kind=bool)
    use_history: bool | Auto = setting(None, "Whether the users' earlier events are an input.", kind=bool)
    use_score: bool | Auto = setting(None, "Whether the first stage's score is an input.", kind=bool)


@dataclass(frozen=True)
class TrainSettings(Generic[Auto]):
    """`train.*`: the optimizers, the length of training, and where it runs."""

    epochs: float | Auto = setting(
        None, "Most passes over the data.", kind=float, least=1e-9, free_in=_UNLESS_SWEPT
    )
    max_steps: int | None = setting(None, "Most optimizer steps.", kind=int, least=1, free_in=_UNLESS_SWEPT)
    patience: int = setting(
        8, "Validations without gain before the end; 0 never stops early.", free_in=_UNLESS_SWEPT
    )
    batch: int | Auto = setting(
        None, "Targets in a step, over all workers.", kind=int, least=1, free_in=_CONTINUING
    )
    lr: float = setting(0.004, "Peak learning rate of the dense part.", free_in=_CONTINUING)
    table_lr: float | Auto = setting(
        None, "Peak learning rate of the item table.", kind=float, free_in=_CONTINUING
    )
    table_decay: float | Auto = setting(
        None, "Weight decay of a row that every step touches, over an epoch.", kind=float, free_in=_CONTINUING
    )
    device: str = setting("auto", "Where workers run.", choices=("auto", "cpu", "cuda"), free_in=_ALWAYS)
    precision: str = setting(
        "auto",
        "Of matrix products; auto is bf16 on hardware that has it.",
        choices=("auto", "fp32", "bf16"),
        free_in=_ALWAYS,
    )
    kernels: str = setting(
        "auto",
        "Kernels; auto is Numba on CPUs and Triton on GPUs, or torch for wide clusters.",
        choices=("auto", "torch", "triton"),
        free_in=_ALWAYS,
    )
    deepspeed: str | None = setting(
        None, "A JSON file of DeepSpeed's configuration, such as its ZeRO stage.", kind=str, free_in=_ALWAYS
    )
    checkpoint_seconds: float = setting(600.0, "Most seconds between checkpoints.", free_in=_ALWAYS)
    timeout: float = setting(1800.0, "Seconds that a worker waits for another.", least=1, free_in=_ALWAYS)
    restarts: int = setting(3, "Times that failed workers are restarted in one command.", free_in=_ALWAYS)


@dataclass(frozen=True)
class Settings(Generic[Auto]):
    """All of a run's settings. Those that its kind of model does not use may still be `auto`."""

    seed: int = setting(
        0, "Seeds the split, the partition, the weights and the batches.", most=2**31 - 1, free_in=_CONTINUING
    )
    data: DataSettings[Auto] = field(default_factory=DataSettings)
    model: ModelSettings[Auto] = field(default_factory=ModelSettings)
    fading: FadingSettings[Auto] = field(default_factory=FadingSettings)
    table: TableSettings[Auto] = field(default_factory=TableSettings)
    rerank: RerankSettings[Auto] = field(default_factory=RerankSettings)
    train: TrainSettings[Auto] = field(default_factory=TrainSettings)

    @property
    def has_negative_rows(self) -> bool:
        """Whether each cluster of the table has a row for ⊥, the paper's general hard negative."""
        return self.model.head == "ratio" and self.fading.has_negative

    def flat(self) -> dict[str, Any]:
        return dict(flatten(asdict(self)))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes`, nested or dotted, each checked against its declaration."""
        result = self
        for key, given in flatten(changes):
            value = parse(key, given)
            group, _, name = key.rpartition(".")
            if group:
                result = replace(result, **{group: replace(getattr(result, group), **{name: value})})
            else:
                result = replace(result, **{name: value})
        if isinstance(result.model.dim, int) and result.model.dim % (2 * result.model.heads):
            raise UserError("model.dim must be a multiple of twice model.heads: RoPE turns pairs of numbers.")
        if result.fading.sigma_min >= min(1, result.fading.sigma_max):
            raise UserError("fading.sigma_min must be below both 1 and fading.sigma_max.")
        return result


RequestedSettings = Settings[None]


def requested(changes: Mapping[str, Any]) -> RequestedSettings:
    return RequestedSettings().updated(changes)


def filled(asked: RequestedSettings, choices: dict[str, Any], stored: Settings | None = None) -> Settings:
    """What is `auto` takes its choice, or in a resumed run the `stored` value."""
    if stored is not None:
        choices = {key: value for key, value in stored.flat().items() if key in choices}
    given = asked.flat()
    changes = {key: value for key, value in choices.items() if given[key] in (None, "auto")}
    return cast(Settings, asked.updated(changes))


def changed_settings(old: Settings[Any], new: Settings[Any], free_in: Occasion) -> list[str]:
    """The settings that differ, although on this occasion they must stay."""
    before = old.flat()
    return [
        key
        for key, value in new.flat().items()
        if value != before[key] and free_in not in DECLARED[key].free_in
    ]


def _declarations(group: Any, prefix: str = "") -> Iterator[tuple[str, Declaration]]:
    for member in fields(group):
        if "declaration" in member.metadata:
            yield prefix + member.name, member.metadata["declaration"]
        else:
            yield from _declarations(getattr(group, member.name), f"{member.name}.")


DECLARED = dict(_declarations(Settings()))


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse(key: str, value: Any) -> Any:
    """A setting's value, from text or from Python, checked against its declaration."""
    if key not in DECLARED:
        raise UserError(f"Unknown setting {key!r}. Did you mean {_nearest(key)!r}?")
    declared = DECLARED[key]
    text = str(value).strip()
    if declared.default is None and text.lower() in ("auto", "none", "null"):
        return None
    if declared.kind is bool:
        return _parse_choice(key, text, ("true", "false")) == "true"
    if declared.choices:
        return _parse_choice(key, text, declared.choices)
    if declared.kind is str:
        return text
    return _parse_number(key, text, declared)


def _nearest(key: str) -> str:
    name = key.rpartition(".")[2]
    in_other_groups = [known for known in DECLARED if known.endswith(f".{name}")]
    return difflib.get_close_matches(key, in_other_groups or DECLARED, n=1, cutoff=0)[0]


def _parse_choice(key: str, text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise UserError(f"{key} must be one of {', '.join(choices)}, not {text!r}.")
    return text.lower()


def _parse_number(key: str, text: str, declared: Declaration) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    whole = declared.kind is int
    in_range = math.isfinite(number) and declared.least <= number <= declared.most
    if not in_range or (whole and not number.is_integer()):
        upper = f" and at most {declared.most}" if declared.most < math.inf else ""
        noun = "a whole number" if whole else "a number"
        raise UserError(f"{key} must be {noun} of at least {declared.least}{upper}, not {text!r}.")
    return int(number) if whole else number


def check_limits(changes: Mapping[str, Any]) -> None:
    for key, given in changes.items():
        value = parse(key, given)
        limit = DECLARED[key].limit
        if limit is not None and value is not None and value > limit:
            raise UserError(f"{key} may be at most {limit:,}, not {value:,}.")


def reference() -> str:
    """Every setting, as a Markdown table."""
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for key, declared in DECLARED.items():
        default = "auto" if declared.default is None else declared.default
        meaning = declared.about
        if declared.choices:
            meaning += f" One of {', '.join(declared.choices)}."
        if declared.limit:
            meaning += f" At most {declared.limit:,}."
        if "resume" in declared.free_in:
            meaning += " May change on resuming."
        lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines)
