"""What differs between training a recommender and a reranker. The loop, the launcher and sweeps do not."""

from collections.abc import Mapping
from typing import Any, Protocol

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.distributed.communicator import Communicator
from distgrow.storage.run_folder import RunFolder


class DataModule(Protocol):
    """Data that has been read, in the command's process."""

    kind: str
    parent: str | None  # the identity of the model that training starts from
    sizes: Sizes | None  # once settled, where memory is worth planning for

    @property
    def fingerprint(self) -> str: ...

    def resolve_settings(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        """The settings with nothing left at `auto`. It also chooses what is held out."""

    def store(self, run: RunFolder) -> None:
        """Parts that an earlier attempt wrote are kept."""

    def release(self, folder: RunFolder) -> None:
        """Let go of the data, and do what this process can while the workers start."""


class Validator(Protocol):
    interval: int  # steps

    def __call__(self) -> dict[str, float]: ...


class Task(Protocol):
    """What a worker trains."""

    watched: str  # the validation figure that picks a checkpoint

    def prepare(self, comm: Communicator) -> None: ...

    def batches(self) -> Any: ...

    def network(self, comm: Communicator) -> Any: ...

    def initialise(self, network: Any) -> None: ...

    def validation(self, network: Any, steps_per_epoch: int) -> Validator: ...

    def needs_finalize(self) -> bool: ...

    def end(self, comm: Communicator) -> None:
        """What follows the last step."""

    def score(self, best: dict[str, float]) -> float:
        """Of the finished model, given its best validation figures. Sweeps compare these."""
