"""Settings from YAML files, and the overrides that a user gives beside them."""

from collections.abc import Mapping
from typing import Any

from distgrow.config import check_limits, flatten, requested
from distgrow.errors import UserError
from distgrow.storage import deepspeed_config, files


def read_settings(path: files.PathOrUri) -> dict[str, Any]:
    """The dotted settings of a YAML file."""
    return dict(flatten(read_yaml(path)))


def read_yaml(path: files.PathOrUri) -> dict[str, Any]:
    import yaml

    path = files.locate(path)
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the settings in {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` settings.")
    return content


def load_overrides(config: files.PathOrUri | None, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """The dotted settings of a file, and others that override them, checked."""
    changes = (read_settings(config) if config else {}) | dict(flatten(settings or {}))
    check_limits(changes)
    given = requested(changes).train.deepspeed
    if given is not None:
        changes["train.deepspeed"] = deepspeed_config.inlined(given)
    return changes
