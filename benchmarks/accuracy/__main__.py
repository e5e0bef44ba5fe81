"""Train and test on the public data sets, and write the tables in docs/accuracy.md and docs/paper.md.

The peers need a GPU, and the other jobs use one where there is one.
Results that the work folder already holds are kept.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.accuracy import report
from benchmarks.accuracy.jobs import PEERS, training_jobs
from benchmarks.accuracy.measures import RESULTS, measure, measure_peer
from benchmarks.suite import is_due, suite_parser
from benchmarks.tasks import make_task
from benchmarks.timing import ROOT


def main() -> None:
    parser = suite_parser("benchmarks.accuracy", __doc__)
    parser.add_argument("--parallel", type=int, default=1, metavar="N", help="jobs at a time")
    args = parser.parse_args()
    results = args.work / RESULTS
    due = {name: job for name, job in training_jobs().items() if is_due(name, results, args.only)}
    for data in {job.data for job in due.values()}:  # before parallel jobs could race to write it
        make_task(data, args.data, args.work)

    threads = max(1, torch.get_num_threads() // args.parallel)
    with ProcessPoolExecutor(
        args.parallel,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=torch.set_num_threads,
        initargs=(threads,),
    ) as pool:
        futures = [pool.submit(measure, name, args.data, args.work) for name in due]
        for future in futures:
            future.result()

    if not args.only:
        for name in PEERS:
            measure_peer(name, args.data, args.work)
        report.write(results, ROOT / "docs")


if __name__ == "__main__":
    main()
