"""Open a run's model for ranking."""

from distgrow.catalog.team import Team
from distgrow.model.network import Network
from distgrow.run import checkpoint
from distgrow.run.folder import Run


def load_network(run: Run, team: Team) -> Network:
    settings = run.settings.updated({"train.kernels": "auto"})
    step = checkpoint.delivered_step(run)
    network = Network(settings, run.tree, team)
    checkpoint.load(run, step, network)
    return network
