"""The last stage of a recommender's training: make its rescorer, and judge it on the validation visits."""

import time
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from distgrow.config import Settings
from distgrow.data import outliers
from distgrow.data.visits import Questions, questions_of, sampled_questions
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import CPU
from distgrow.host_memory import release_memory, reuse_memory
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring import fitting, storage
from distgrow.rescoring.content import SIMILAR_ITEMS
from distgrow.rescoring.examples import examples_on_rank0
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.recipe import Recipe, pace_of, type_weights_of
from distgrow.rescoring.repeats import fit_repeats
from distgrow.rescoring.shortlist import Sources
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import CaughtUpRun, Run
from distgrow.retrieval.top_k import TopK, chunks
from distgrow.storage import locks, tensors
from distgrow.training.checkpoint import delivered_steps
from distgrow.training.step import precision_of


class Verdict(TypedDict):
    """What validation made of the rescorer. It has no metrics if no validation visit has a history."""

    mixture: NotRequired[dict[str, float]]  # the metrics with the rescorer
    network: NotRequired[dict[str, float]]  # and without it
    penalty: NotRequired[float]  # with which the gate was fitted
    used: bool


def lacks_rescorer(run: Run) -> bool:
    """Whether the settings ask for a rescorer, and the delivered checkpoint has yet to get one."""
    if not run.settings.model.memory:
        return False
    return not storage.is_whole(run) or run.rescorer_report()["step"] != delivered_steps(run)[0]


def add_rescorer(run: Run, comm: Communicator) -> None:
    """Count, fit the gate, and store both with the verdict. Every worker calls this."""
    started = time.perf_counter()
    recipe = _recipe_for(run)
    # Counting takes about as much memory as the table, so the network is loaded after it.
    manifest = _count(run, recipe, comm)
    if recipe.content:
        manifest["checksums"] |= comm.run_on_rank0(lambda: _find_similar(run))
    if run.settings.data.keep_seen:
        manifest["checksums"] |= comm.run_on_rank0(lambda: _fit_repeats(run, recipe))
    network, step = load_network(run, comm)
    sources = storage.open_sources(run, manifest, network.table, run.data)
    gate, verdict = _fit_and_judge(network, sources, run.validation_questions())

    def commit() -> None:
        locks.check(run.lock_folder, run.token)
        storage.commit(run, manifest, gate, {**verdict, "step": step})
        run.event_log.add("memory", step=step, **verdict, seconds=time.perf_counter() - started)

    comm.run_on_rank0(commit)
    reuse_memory()


def carry_rescorer_over(run: CaughtUpRun, comm: Communicator) -> None:
    """Count all events, and fit a gate to all held-out visits. Every worker calls this."""
    tested = run.tested
    report = tested.rescorer_report()
    recipe = storage.read_recipe(report)
    gate = _fit_to_all_held_out(tested, report, comm) if report["used"] else None
    manifest = _count(run, recipe, comm)

    def commit() -> None:
        locks.check(run.lock_folder, run.token)
        if recipe.content:
            manifest["checksums"] |= storage.write_similar(run, storage.read_similar(tested))
        repeats = storage.read_repeats(tested, report)
        if repeats is not None:
            manifest["checksums"] |= storage.write_repeats(run, repeats)
        verdict = report | {"step": delivered_steps(run)[0]}
        storage.commit(run, manifest, gate or storage.read_gate(tested), verdict)

    comm.run_on_rank0(commit)
    reuse_memory()


def _fit_to_all_held_out(tested: Run, manifest: dict[str, Any], comm: Communicator) -> Gate | None:
    """Only the tested model's shortlists show what a gate will meet. Rank 0 gets the gate."""
    network, _ = load_network(tested, comm)
    sources = storage.open_sources(tested, manifest, network.table, tested.data)
    questions = questions_of(tested.data, np.union1d(tested.split.valid, tested.split.test))
    shuffled = np.random.default_rng(tested.settings.seed).permutation(len(questions))
    _, examples = _examples(network, sources, questions[shuffled])
    if examples is None:
        return None
    return fitting.train_gate(
        examples, torch.arange(len(examples.user)), manifest["penalty"], _precision(network.settings)
    )


def _recipe_for(run: Run) -> Recipe:
    data = run.data
    return Recipe(
        pace=pace_of(outliers.usual_events(data)),
        history=True,
        # Where the held-out events lie anywhere in time, the counts' newest moment means nothing to them.
        trends=run.split.cut is not None,
        content=data.content is not None,
        type_weights=type_weights_of(run.split.training(data)),
    )


def _count(run: Run, recipe: Recipe, comm: Communicator) -> dict[str, Any]:
    now = run.learned_until
    run.release_pages()
    release_memory()
    manifest = storage.write_counts(run, run.tree, run.split.training(run.data), recipe, now, comm)
    run.release_pages()
    release_memory()
    return manifest


def _find_similar(run: Run) -> tensors.Checksums:
    from distgrow.partition.similar import similar_items  # it loads FAISS

    assert run.data.content is not None
    return storage.write_similar(run, similar_items(run.data.content, SIMILAR_ITEMS))


def _fit_repeats(run: Run, recipe: Recipe) -> tensors.Checksums:
    training = run.split.training(run.data)
    questions = sampled_questions(run.data, training, fitting.MOST_QUESTIONS, run.settings.seed)
    if not len(questions):
        return {}
    return storage.write_repeats(run, fit_repeats(questions, recipe, _precision(run.settings)))


def _precision(settings: Settings) -> torch.dtype:
    """Gates are fitted on the CPU, whatever trains the network."""
    return precision_of("fp32" if settings.train.precision == "fp32" else "auto", CPU)


def _examples(
    network: RetrievalModel, sources: Sources, questions: Questions
) -> tuple[Questions, fitting.Examples | None]:
    """The first questions that have a history, and on rank 0 their examples, if there are any."""
    # An empty history gets popular items, with or without the rescorer.
    questions = questions[np.flatnonzero(questions.histories.lengths)[: fitting.MOST_QUESTIONS]]
    parts = (questions[chunk] for chunk in chunks(questions.histories, k=1))
    return questions, examples_on_rank0(network, sources, parts)


def _fit_and_judge(network: RetrievalModel, sources: Sources, questions: Questions) -> tuple[Gate, Verdict]:
    """Every worker calls this. Only rank 0 gets the fitted gate and the real verdict."""
    questions, examples = _examples(network, sources, questions)
    drop_seen = not network.settings.data.keep_seen
    alone = metrics.means(metrics.model_hits(TopK(network), questions, drop_seen)) if len(questions) else {}
    if examples is None:
        return Gate(inputs=1, units=1), Verdict(used=False)

    fits = []
    for penalty in fitting.penalties_for(examples):
        gate, scores = fitting.cross_fit(examples, penalty, _precision(network.settings))
        rescored = metrics.means(metrics.hits_in(examples.items, scores, questions.answers))
        is_no_worse = rescored[metrics.HEADLINE] >= alone[metrics.HEADLINE]
        fits.append((gate, Verdict(mixture=rescored, network=alone, penalty=penalty, used=is_no_worse)))
    return max(fits, key=lambda fit: fit[1]["mixture"][metrics.HEADLINE])
