"""Open a run's model for ranking."""

from typing import TYPE_CHECKING

from distgrow.distributed.communicator import Communicator
from distgrow.embedding.imputation import impute
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval.run import Run
from distgrow.storage.run_folder import RECOMMENDER
from distgrow.training import checkpoint

if TYPE_CHECKING:
    from distgrow.rescoring.rescored import RescoredModel


def load_network(run: Run, comm: Communicator) -> tuple[RetrievalModel, int]:
    """And the step of its checkpoint."""
    steps = checkpoint.delivered_steps(run.expect(RECOMMENDER))
    network = RetrievalModel(run.settings.updated({"train.kernels": "auto"}), run.tree, comm)
    step = checkpoint.load(run, steps, network)
    if run.data.vectors is not None:
        impute(network.table, run.data.vectors)
    return network, step


def with_rescorer(run: Run, network: RetrievalModel) -> "RetrievalModel | RescoredModel":
    """What the run recommends with: the memory joins in where validation has agreed."""
    if not run.rescorer_report().get("used"):
        return network
    from distgrow.retrieval import rescorer_files

    return rescorer_files.load(run, network)
