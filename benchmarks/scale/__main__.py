"""Large catalogs and logs: time, memory and traffic of whole commands, beside what `distgrow plan` says."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.scale import measures, report
from benchmarks.suite import Job, run_suite
from benchmarks.timing import ROOT


def jobs(work: Path) -> Iterator[Job]:
    yield "compiling", partial(measures.compile_kernels, work)
    for size in measures.RUNS:
        yield size.name, partial(measures.whole_run, size, work)
    yield "prepare", partial(measures.preparing, work)


if __name__ == "__main__":
    run_suite(
        "benchmarks.scale", __doc__, "scale", jobs, partial(report.write, docs=ROOT / "docs"), data=False
    )
