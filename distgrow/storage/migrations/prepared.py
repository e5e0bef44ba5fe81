"""The manifests of prepared data. Its Arrow files are the same in every format."""

from typing import Any

from distgrow.storage import files
from distgrow.storage.files import Location

# Format 3 notes why events were filtered out, but not the options that did it.
_OPTIONS_BY_REASON = {
    "of other types": ["event_types"],
    "rated too low": ["min_rating"],
    "of rare users or items": ["min_user_events", "min_item_events"],
}


def prepared_manifest(location: Location) -> dict[str, Any]:
    """`prepared.json`, with `rare` and with every one of the `notes`. Formats 1 and 2 have no notes."""
    manifest = files.read_json(location)
    recorded = manifest.get("notes", {})
    notes = _inferred_notes(recorded, manifest["dropped_rows"]) | recorded
    return {"rare": False} | manifest | {"notes": notes}


def _inferred_notes(recorded: dict[str, Any], dropped_rows: int) -> dict[str, Any]:
    """What an earlier release would have noted, going by what it did note."""
    filtered = recorded.get("filtered", {})
    return {
        "read": None,
        "columns": {},
        "names": [],
        "separator": None,
        "time_format": recorded.get("dates"),
        "dates": None,
        "blank": {},
        "dropped": {"no user or no item": dropped_rows} if dropped_rows else {},  # the only reason then
        "problem": "",
        "duplicates": None,  # they were kept
        "filters": {"drop_repeats": True} if "repeats" in filtered else {},
        "unknown_filters": [
            options for reason, options in _OPTIONS_BY_REASON.items() if filtered.get(reason)
        ],
        "filtered": {},
        "vectors": None,
        "table": None,
        "types": [],
        "ties": None,
        "target_types": None,
    }


def keeps_duplicates(folder: Location) -> bool:
    """Whether a run or a sweep began before format 4, and so resumes with duplicates and without types."""
    for data in (folder / "data", folder / "shared" / "data"):
        for manifest in (data / "prepared.json", data / "lists.json"):
            if manifest.is_file():
                return files.format_of(manifest) < 4
    return False
