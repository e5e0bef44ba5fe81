"""Open a run's model for ranking."""

from distgrow.distributed.communicator import Communicator
from distgrow.embedding.imputation import impute
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring import storage
from distgrow.rescoring.rescored import RescoredModel
from distgrow.retrieval.run import Run
from distgrow.storage.run_folder import RECOMMENDER
from distgrow.training import checkpoint


def load_network(run: Run, comm: Communicator) -> tuple[RetrievalModel, int]:
    """The run's trained network, sharded over the workers, and the step of its checkpoint."""
    steps = checkpoint.delivered_steps(run.expect(RECOMMENDER))
    # The kernels that it trained with may not suit this machine.
    settings = run.settings.updated({"train.kernels": "auto"})
    network = RetrievalModel(settings, run.tree, comm, run.known_items())
    step = checkpoint.load(run, steps, network)
    if run.data.content is not None:
        impute(network.table, run.data.content)
    return network, step


def with_rescorer(run: Run, network: RetrievalModel) -> RetrievalModel | RescoredModel:
    """What the run recommends with: the network, and its rescorer if validation found that better."""
    if not run.rescorer_report().get("used"):
        return network

    return storage.load(run, network, run.data)
