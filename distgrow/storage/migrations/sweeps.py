"""Sweeps, which began with format 3. Their trials' records have not changed since."""

from typing import Any

from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import all_settings


def sweep_manifest(location: Location, assumed_parent: str | None = None) -> dict[str, Any]:
    """`sweep.json`. Format 3 does not record the model that the trials start from, so that one is assumed."""
    manifest: dict[str, Any] = {"parent": assumed_parent} | files.read_json(location)
    return manifest | {"settings": all_settings(manifest["kind"], manifest["settings"])}
