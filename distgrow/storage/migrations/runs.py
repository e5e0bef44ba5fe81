"""The manifests of runs."""

from typing import Any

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


def run_manifest(location: Location) -> dict[str, Any]:
    """`run.json`, with dotted settings. `needs_rescorer` says whether the run is unfinished without one."""
    manifest = files.read_json(location)
    recorded = dict(flatten(manifest["settings"]))
    return {
        "kind": manifest.get("kind", "recommender"),
        "data": manifest["data"],
        "parent": manifest.get("parent"),
        "settings": _UNRECORDED | recorded,
        # A run of format 1 has none, and gains one only if it is trained on.
        "needs_rescorer": recorded.get("model.memory", False),
    }


def rows_manifest(location: Location) -> dict[str, Any]:
    """The manifest of a folder of tensor files. Formats before 3 have no checksums."""
    return {"checksums": {}} | files.read_json(location)
