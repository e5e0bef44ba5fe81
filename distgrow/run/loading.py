"""Open a run's model for ranking."""

from typing import TYPE_CHECKING

from distgrow.catalog.team import Team
from distgrow.model.network import Network
from distgrow.run import checkpoint
from distgrow.run.folder import Run

if TYPE_CHECKING:
    from distgrow.memory.mixture import Mixture


def load_network(run: Run, team: Team) -> Network:
    settings = run.settings.updated({"train.kernels": "auto"})
    step = checkpoint.delivered_step(run)
    network = Network(settings, run.tree, team)
    checkpoint.load(run, step, network)
    return network


def with_memory(run: Run, network: Network) -> "Network | Mixture":
    """What the run recommends with: the memory joins in where validation has agreed."""
    if not run.remembered().get("used"):
        return network
    from distgrow.run import memory

    return memory.load(run, network)
