"""What differs between training a recommender and a reranker. The loop, the launcher and sweeps do not."""

from collections.abc import Mapping
from typing import Any, Protocol

from distgrow.catalog.team import Team
from distgrow.config import Settings
from distgrow.run.folder import RERANKER, Run
from distgrow.training.defaults import Sizes


class Material(Protocol):
    """Data that has been read, in the command's process."""

    kind: str
    parent: str | None  # the identity of the model that training starts from
    sizes: Sizes | None  # once settled, where memory is worth planning for

    @property
    def fingerprint(self) -> str: ...

    def settle(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        """The settings with nothing left at `auto`. It also chooses what is held out."""

    def store(self, run: Run) -> None:
        """Parts that an earlier attempt wrote are kept."""

    def hand_over(self, run: Run) -> None:
        """Let go of the data, and do what this process can while the workers start."""


class Validation(Protocol):
    interval: int  # steps

    def __call__(self) -> dict[str, float]: ...


class Course(Protocol):
    """What a worker trains."""

    watched: str  # the validation figure that picks a checkpoint

    def prepare(self, team: Team) -> None: ...

    def batches(self) -> Any: ...

    def network(self, team: Team) -> Any: ...

    def initialise(self, network: Any) -> None: ...

    def validation(self, network: Any, steps_per_epoch: int) -> Validation: ...

    def lacks_ending(self) -> bool: ...

    def end(self, team: Team) -> None:
        """What follows the last step."""

    def score(self, best: dict[str, float]) -> float:
        """Of the finished model, given its best validation figures. Sweeps compare these."""


def course_of(run: Run) -> Course:
    if run.kind == RERANKER:
        from distgrow.training.reranking import ListCourse

        return ListCourse.of(run)
    from distgrow.training.retrieval import EventCourse

    return EventCourse(run)
