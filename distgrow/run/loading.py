"""Open a run's model for ranking."""

from typing import TYPE_CHECKING

from distgrow.catalog.described import impute
from distgrow.catalog.team import Team
from distgrow.model.network import Network
from distgrow.run import checkpoint
from distgrow.run.folder import RECOMMENDER, Run

if TYPE_CHECKING:
    from distgrow.memory.mixture import Mixture


def load_network(run: Run, team: Team) -> tuple[Network, int]:
    """And the step of its checkpoint."""
    steps = checkpoint.delivered_steps(run.expect(RECOMMENDER))
    network = Network(run.settings.updated({"train.kernels": "auto"}), run.tree, team)
    step = checkpoint.load(run, steps, network)
    if run.data.vectors is not None:
        impute(network.table, run.data.vectors)
    return network, step


def with_memory(run: Run, network: Network) -> "Network | Mixture":
    """What the run recommends with: the memory joins in where validation has agreed."""
    if not run.remembered().get("used"):
        return network
    from distgrow.run import memory

    return memory.load(run, network)
