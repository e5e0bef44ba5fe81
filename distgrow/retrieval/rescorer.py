"""The last stage of a recommender's training: make its rescorer, and judge it on the validation events."""

import time
from typing import NotRequired, TypedDict

import numpy as np

from distgrow.distributed.communicator import Communicator
from distgrow.host_memory import release_memory, reuse_memory
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring import fitting, storage
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.transitions import Transitions
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import chunks
from distgrow.storage import locks
from distgrow.training.checkpoint import delivered_steps

_CHUNK_AS_FOR_K = 2048  # a user's evidence takes about as much room as a list of this many items


class Verdict(TypedDict):
    """What validation made of the rescorer. It has no metrics if no validation event has a history."""

    mixture: NotRequired[dict[str, float]]  # the metrics with the rescorer
    network: NotRequired[dict[str, float]]  # and without it
    used: bool


def lacks_rescorer(run: Run) -> bool:
    """Whether the settings ask for a rescorer, and the delivered checkpoint has yet to get one."""
    if not run.settings.model.memory:
        return False
    return not storage.is_whole(run) or run.rescorer_report()["step"] != delivered_steps(run)[0]


def add_rescorer(run: Run, comm: Communicator) -> None:
    """Count, fit the gate, and store both with the verdict. Every worker calls this."""
    started = time.perf_counter()
    # Counting takes about as much memory as the table, so the network is loaded after it.
    run.release_pages()
    release_memory()
    manifest = storage.write_counts(run, run.tree, run.split.training(run.data), comm)
    run.release_pages()
    release_memory()
    network, step = load_network(run, comm)
    gate, verdict = _fit_and_judge(run, network, storage.open_counts(run, manifest, network.table))

    def commit() -> None:
        locks.check(run.path, run.token)
        storage.commit(run, manifest, gate, {**verdict, "step": step})
        run.event_log.add("memory", step=step, **verdict, seconds=time.perf_counter() - started)

    comm.run_on_rank0(commit)
    reuse_memory()


def _fit_and_judge(run: Run, network: RetrievalModel, transitions: Transitions) -> tuple[Gate, Verdict]:
    """Every worker calls this. Only rank 0 gets the fitted gate and the real verdict."""
    questions = run.validation_questions()[: fitting.MOST_EVENTS]
    histories = questions.histories
    targets = questions.answers.item[questions.answers.start]
    # An empty history gets popular items, with or without the rescorer.
    has_history = histories.lengths > 0
    histories = histories[has_history]
    targets = targets[has_history]

    fitted = None
    if len(targets):
        history_chunks = (histories[chunk] for chunk in chunks(histories, _CHUNK_AS_FOR_K))
        fitted = fitting.fit_gate(network, transitions, history_chunks, targets)
    if fitted is None:
        return Gate(), Verdict(used=False)

    rescored = _shortlist_metrics(fitted.items, fitted.rescored_scores, targets)
    alone = _shortlist_metrics(fitted.items, fitted.network_scores, targets)
    is_better = rescored[metrics.HEADLINE] > alone[metrics.HEADLINE]
    return fitted.gate, Verdict(mixture=rescored, network=alone, used=is_better)


def _shortlist_metrics(items: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    from distgrow.data.histories import Histories

    return metrics.means(
        metrics.hits_in(items, scores, Histories.packed(targets, np.ones(len(targets), int)))
    )
