"""Prepared data."""

from distgrow.storage import files
from distgrow.storage.files import Location


def keeps_duplicates(folder: Location) -> bool:
    """A run or a sweep that began before format 4 resumes on the events that it began with."""
    for data in (folder / "data", folder / "shared" / "data"):
        for manifest in (data / "prepared.json", data / "lists.json"):
            if manifest.is_file():
                return files.format_of(manifest) < 4
    return False
