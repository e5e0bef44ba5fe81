"""Train on each log up to a cut, score the later visits, and print the tables.

Results that the work folder already holds are kept. To measure one again, delete
WORK/results/CUT/TASK/MODEL.json.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.forward import report
from benchmarks.forward.models import MODELS, applies, measure
from benchmarks.forward.questions import Questions
from benchmarks.forward.tasks import CUTS, TASKS
from benchmarks.pages import read_results
from benchmarks.suite import is_due


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forward", description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of the logs that benchmarks/forward/tasks.py names"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="WORK", help="the work folder")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--cut", choices=CUTS, default="test")
    args = parser.parse_args(arguments)

    for task in args.tasks:
        questions = Questions(task, args.cut, args.data.absolute(), args.out.absolute())
        for model in args.models:
            if applies(model, questions.task) and is_due(model, questions.results, only=None):
                print(f"== {task}/{model}", file=sys.stderr, flush=True)
                measure(model, questions)

    results = read_results(args.out / "results" / args.cut)
    print(report.figures(results), report.leads(results), report.searches(results), sep="\n\n")


if __name__ == "__main__":
    main()
