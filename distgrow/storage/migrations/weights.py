"""The dense weights of checkpoints, and their optimizer's state."""

import re
from collections.abc import Mapping

from torch import Tensor

from distgrow.storage import files
from distgrow.storage.files import Location

# Patterns of parameters' names before format 4, and what they are now.
_RENAMED = {
    r"^encoder\.taps$": "encoder.conv_weight",
    r"^(encoder\.blocks\.\d+)\.mix$": r"\1.out_proj",
    r"^queries\.": "head.queries.",
    r"^ratio\.non_preference$": "head.mlp.non_preference",
    r"^ratio\.of_(item|user|time)\.": r"head.mlp.\1_proj.",
    r"^ratio\.out\.": "head.mlp.out_proj.",
}
_BUFFER = "evaluator.order_matters"  # the only stored weight that is no parameter
# The parts of those names, in the order in which a flat optimizer state holds the parameters.
_ORDER = re.findall(
    r"\w+",
    """
    top encoder queries ratio evaluator denoiser
    taps blocks score rank history match attentions perceptrons
    likeness alone added feedback log_scale in_order attention
    position sides qkv query key pair mix up down
    non_preference of_item of_user of_time out weight bias
    """,
)


def dense_weights(stored: Mapping[str, Tensor], manifest: Location) -> dict[str, Tensor]:
    """The stored weights under today's names."""
    if files.format_of(manifest) >= 4:
        return dict(stored)
    return {_renamed(name): weight for name, weight in stored.items()}


def optimizer_state(
    stored: Mapping[str, Tensor], weights: Mapping[str, Tensor], manifest: Location
) -> dict[str, Tensor]:
    """Before format 4, each moment is one vector over all the stored `weights`."""
    if files.format_of(manifest) >= 4:
        return dict(stored)
    names = sorted(set(weights) - {_BUFFER}, key=_place)
    sizes = [weights[name].numel() for name in names]
    state = {"steps": stored["steps"]}
    for old, moment in (("mean", "exp_avg"), ("variance", "exp_avg_sq")):
        for name, part in zip(names, stored[old].split(sizes), strict=True):
            state[f"{moment}.{_renamed(name)}"] = part.view_as(weights[name])
    return state


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _place(name: str) -> list[int]:
    """Sorts old names in the order of a flat optimizer state."""
    return [int(part) if part.isdecimal() else _ORDER.index(part) for part in name.split(".")]
