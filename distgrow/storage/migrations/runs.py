"""The manifests of runs."""

from typing import Any, NamedTuple

from distgrow.config import flatten
from distgrow.storage import files
from distgrow.storage.files import Location

# What a run of an earlier format was trained with, for the settings that it does not record.
_UNRECORDED = {
    "model.convolution": 0,
    "model.cluster_input": 1.0,
    "fading.offset": False,
    "table.format": "fp32",
}
_UNRECORDED_OF_RECOMMENDER = {
    "data.holdout": "last",
    "data.catch_up": False,
    "data.ties": "order",
    "model.event_features": False,
}


class RunManifest(NamedTuple):
    """What `run.json` says."""

    kind: str
    fingerprint: str
    parent: str | None
    settings: dict[str, Any]  # dotted
    needs_rescorer: bool  # whether the run is unfinished without one


def run_manifest(location: Location) -> RunManifest:
    stored = files.read_json(location)
    recorded = dict(flatten(stored["settings"]))
    kind = stored.get("kind", "recommender")
    return RunManifest(
        kind=kind,
        fingerprint=stored["data"],
        parent=stored.get("parent"),
        settings=all_settings(kind, recorded),
        # A run of format 1 has none, and gains one only if it is trained on.
        needs_rescorer=recorded.get("model.memory", False),
    )


def all_settings(kind: str, recorded: dict[str, Any]) -> dict[str, Any]:
    """The dotted settings that a run or a sweep has recorded, with those that did not yet exist."""
    if kind == "recommender":
        return _UNRECORDED | _UNRECORDED_OF_RECOMMENDER | recorded
    return _UNRECORDED | recorded


def rescorer_manifest(location: Location) -> dict[str, Any]:
    """`memory.json`. Before format 4 a rescorer has only the transitions, as the default recipe says."""
    return {"recipe": {}, "now": None, "trending": []} | rows_manifest(location)


def rows_manifest(location: Location) -> dict[str, Any]:
    """The manifest of a folder of tensor files. Formats before 3 have no checksums."""
    return {"checksums": {}} | files.read_json(location)
