"""Run the main benchmarks, one at a time, and write their tables and plots in docs/benchmarks.md.

Results that the work folder already holds are kept, so the same command continues a suite that was stopped.
"""

from functools import partial

from benchmarks import report
from benchmarks.jobs import RESULTS, jobs
from benchmarks.suite import run_suite
from benchmarks.timing import ROOT

if __name__ == "__main__":
    run_suite("benchmarks", __doc__, RESULTS, jobs, partial(report.write, docs=ROOT / "docs"))
