"""What differs between training a recommender and a reranker. The loop, the launcher and sweeps do not."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.distributed.communicator import Communicator
from distgrow.storage.run_folder import RunFolder
from distgrow.training.step import TrainableModel, TrainingBatch

Network = TypeVar("Network", bound=TrainableModel)


class DataModule(Protocol):
    """The data of a run, as the caller's process has read it. `fit_run` calls the methods in their order."""

    kind: str  # of run: a recommender or a reranker
    parent: str | None  # the identity of the model that training starts from
    sizes: Sizes | None  # set by `resolve_settings`, where memory is worth planning for

    @property
    def fingerprint(self) -> str:
        """A hash of the data, by which a resumed run knows that it is the same."""

    def resolve_settings(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        """The user's `changes`, with every `auto` resolved. It also chooses what is held out.

        `stored` are the settings of the run that is being resumed, if any.
        """

    def store(self, run: RunFolder) -> None:
        """Write the data into the run's folder, keeping the parts that an earlier attempt wrote."""

    def release(self, folder: RunFolder) -> None:
        """Free the data's memory, and do what this process can while the workers start."""


class BatchSource(Protocol):
    """The training data, as a function from a step to a batch. So a resumed run needs only the step."""

    @property
    def steps_per_epoch(self) -> int: ...

    def batch(self, step: int, rank: int, world_size: int, /) -> TrainingBatch:
        """One worker's part of a step's batch."""


class Validator(Protocol):
    """A function that scores the network on the validation data. All workers call it together."""

    interval: int  # steps between calls

    def __call__(self) -> dict[str, float]: ...


class Task(Protocol[Network]):
    """What a worker trains: a network, its batches and its validation."""

    watched: str  # the validation metric that picks the best checkpoint; higher is better

    def prepare(self, comm: Communicator) -> None:
        """Make what the network needs and the run's folder lacks, such as the catalog's partition."""

    def batches(self) -> BatchSource: ...

    def network(self, comm: Communicator) -> Network:
        """A network whose weights are yet to be set, by `initialise` or from a checkpoint."""

    def initialise(self, network: Network) -> None:
        """Set the weights with which a new run starts."""

    def validation(self, network: Network, steps_per_epoch: int) -> Validator | None:
        """None if nothing is held out. The last step then gives the model."""

    def needs_finalize(self) -> bool:
        """Whether `end` has work left to do."""

    def end(self, comm: Communicator) -> None:
        """Do what follows the last step, such as fitting the rescorer."""


class ScoredTask(Task[Network], Protocol[Network]):
    """A task that has validation data, and so can be swept."""

    def score(self, best: dict[str, float]) -> float:
        """The finished model's score, given its best validation metrics. Sweeps compare these."""
