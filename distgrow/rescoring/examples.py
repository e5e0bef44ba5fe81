"""The examples that a rescorer's gate learns from: held-out visits.

Training events would mislead it. A training target is itself in the counts, and the network has learned it
too, so the gate would come to trust both too much.
"""

from collections.abc import Iterable

import numpy as np
import torch

from distgrow.data.arrays import owners
from distgrow.data.visits import Questions
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring.fitting import Examples, labels_of
from distgrow.rescoring.rescored import Shortlists, shortlists_of
from distgrow.rescoring.shortlist import Sources


@torch.no_grad()
def examples_on_rank0(
    network: RetrievalModel, sources: Sources, chunks: Iterable[Questions]
) -> Examples | None:
    """Every worker calls this, and all but the first get None. No history may be empty."""
    parts = []
    for questions in chunks:
        histories = questions.histories
        shortlists = shortlists_of(network, sources, histories, network.search(histories))
        if network.comm.rank == 0:
            parts.append(_examples(network, shortlists, questions))
    return Examples.joined(parts) if parts else None


def _examples(network: RetrievalModel, shortlists: Shortlists, questions: Questions) -> Examples:
    """An answer that is neither shortlisted nor within the network's reach has no label."""
    answers = questions.answers.compact()
    is_reachable = network.known.contain(answers.item)
    if not network.settings.data.keep_seen:
        is_reachable &= ~np.isin(answers.keys(), questions.histories.keys())
    reachable = np.bincount(owners(answers.lengths)[is_reachable], minlength=len(questions))
    is_answer = answers.contain(shortlists.items)
    shortlisted = (is_answer & network.known.contain(shortlists.items)).sum(1)
    labels = labels_of(is_answer, reachable - shortlisted, questions)
    scores = torch.from_numpy(shortlists.scores)
    return Examples(shortlists.items, scores, shortlists.inputs.half(), labels, questions.user)
