"""What is done every day in production: reading a log, going on with new events, serving, and new items.

The tables are written in docs/benchmarks.md, and the one on new items in docs/accuracy.md.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.daily import cold_items, load, new_events, reading, report
from benchmarks.suite import Job, run_suite
from benchmarks.timing import ROOT


def jobs(data: Path, work: Path) -> Iterator[Job]:
    yield "reading", partial(reading.measure, data, work)
    yield "before", partial(new_events.before, data, work)
    yield "retrained", partial(new_events.retrained, data, work)
    yield "continued", partial(new_events.continued, data, work)
    yield "serving", partial(load.measure, new_events.run_folder("retrained", work))
    yield "described", partial(cold_items.measure, data)


if __name__ == "__main__":
    run_suite("benchmarks.daily", __doc__, "daily", jobs, partial(report.write, docs=ROOT / "docs"))
