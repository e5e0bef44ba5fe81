"""A user's DeepSpeed configuration. Settings hold its content, so that a run depends on no other file."""

import json
from typing import Any

from distgrow.errors import UserError
from distgrow.storage import files

# What would part the dense encoder from the item table, which DeepSpeed does not train, and what sets it.
_SET_ELSEWHERE = {
    "optimizer": "train.lr",
    "scheduler": "train.lr and train.epochs",
    "train_batch_size": "train.batch",
}
_PRECISIONS = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast")


def inlined(given: str) -> str:
    """The checked JSON of a file, or of JSON text."""
    try:
        config = json.loads(given if given.startswith("{") else files.locate(given).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the DeepSpeed configuration {given}: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f"The DeepSpeed configuration {given} must be a JSON object.")
    _check(config)
    return json.dumps(config, sort_keys=True)


def _check(config: dict[str, Any]) -> None:
    for key, settings in _SET_ELSEWHERE.items():
        if key in config:
            raise UserError(f"Take {key!r} out of the DeepSpeed configuration, and use {settings}.")
    for key in _PRECISIONS:
        if _section(config, key).get("enabled"):
            raise UserError(f"Take {key!r} out of the DeepSpeed configuration, and use train.precision.")
    if config.get("gradient_accumulation_steps", 1) != 1:
        raise UserError("DeepSpeed's gradient_accumulation_steps must be 1. Raise train.batch instead.")
    if _section(config, "zero_optimization").get("stage", 0) not in (0, 1, 2):
        raise UserError("DeepSpeed's ZeRO stage must be 0, 1 or 2.")


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key, {})
    if not isinstance(section, dict):
        raise UserError(f"In the DeepSpeed configuration, {key!r} must be a JSON object.")
    return section
