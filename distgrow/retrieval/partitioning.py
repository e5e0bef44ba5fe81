"""Partition a run's catalog, from its training events alone."""

from torch import Tensor

from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.run import Run
from distgrow.storage import files, tensors
from distgrow.training import checkpoint


def lacks_catalog(run: Run) -> bool:
    """Whether the run has yet to get its tree and starting vectors."""
    has_trained = checkpoint.read_state(run).step > 0
    return not has_trained and not run.start_record.exists()


def partition(run: Run, comm: Communicator) -> None:
    """Write the run's tree, and the vectors that its rows start from. Every worker calls this."""
    from distgrow.partition.build import build_catalog  # it loads FAISS

    checksums: tensors.Checksums = {}

    def write_vectors(first_row: int, vectors: Tensor) -> None:
        checksums.update(tensors.write_rows(run.start, first_row, {"vectors": vectors}))

    tree = build_catalog(
        run.split.training(run.data), len(run.data.items), run.settings, comm, write_vectors, run.data.content
    )
    manifest = tensors.record_of(comm.run_on_all(lambda: checksums))
    run.release_pages()

    def commit() -> None:
        assert tree is not None  # on rank 0
        tensors.write(run.tree_file, tree.arrays())
        files.write_json(run.start_record, manifest)
        run.event_log.add("partition", clusters=tree.clusters)

    comm.run_on_rank0(commit)
