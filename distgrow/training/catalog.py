"""Partition a run's catalog, from its training events alone."""

from torch import Tensor

from distgrow import files
from distgrow.catalog.team import Team
from distgrow.run import checkpoint, tensors
from distgrow.run.folder import Run


def lacks_catalog(run: Run) -> bool:
    return not (checkpoint.read_state(run).step or run.start_record.exists())


def partition(run: Run, team: Team) -> None:
    """Every worker calls this."""
    from distgrow.catalog.build import build_catalog

    written: tensors.Checksums = {}

    def keep(first: int, vectors: Tensor) -> None:
        written.update(tensors.write_rows(run.start, first, {"vectors": vectors}))

    tree = build_catalog(
        run.split.training(run.data), len(run.data.items), run.settings, team, keep, run.data.vectors
    )
    record = tensors.record_of(team.each(lambda: written))
    run.forget()

    def commit() -> None:
        assert tree is not None
        tensors.write(run.tree_file, tree.arrays())
        files.write_json(run.start_record, record)
        run.journal.add("partition", clusters=tree.rank)

    team.first(commit)
