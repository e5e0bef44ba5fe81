"""Partition a run's catalog, from its training events alone."""

from torch import Tensor

from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.run import Run
from distgrow.storage import files, tensors
from distgrow.training import checkpoint


def lacks_catalog(run: Run) -> bool:
    return not (checkpoint.read_state(run).step or run.start_record.exists())


def partition(run: Run, comm: Communicator) -> None:
    """Every worker calls this."""
    from distgrow.partition.build import build_catalog

    written: tensors.Checksums = {}

    def keep(first: int, vectors: Tensor) -> None:
        written.update(tensors.write_rows(run.start, first, {"vectors": vectors}))

    tree = build_catalog(
        run.split.training(run.data), len(run.data.items), run.settings, comm, keep, run.data.vectors
    )
    record = tensors.record_of(comm.run_on_all(lambda: written))
    run.release_pages()

    def commit() -> None:
        assert tree is not None
        tensors.write(run.tree_file, tree.arrays())
        files.write_json(run.start_record, record)
        run.event_log.add("partition", clusters=tree.clusters)

    comm.run_on_rank0(commit)
