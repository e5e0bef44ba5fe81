"""The command line of a set of benchmarks. It runs them one at a time, and continues where it was stopped."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.pages import Results

Job = tuple[
    str, Callable[[], Results]
]  # a name, which is also its result's path, and the call that measures it


def suite_parser(module: str, about: str, data: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    if data:
        parser.add_argument("data", type=Path, help="the data sets that docs/benchmarks.md describes")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="run just these jobs, and write no report")
    return parser


def is_due(name: str, results: Path, only: list[str] | None) -> bool:
    """Whether a job is asked for, and has no finished result yet."""
    if only and not any(Path(name).match(pattern) for pattern in only):
        return False
    path = results / f"{name}.json"
    # A peer writes its result as it goes, and marks it when it has finished.
    return not path.exists() or not json.loads(path.read_text()).get("finished", True)


def save_result(name: str, results: Path, result: Results) -> None:
    path = results / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1))


def run_suite(
    module: str,
    about: str,
    folder: str,
    jobs: Callable[..., Iterable[Job]],
    write: Callable[[Path], None],
    data: bool = True,
) -> None:
    """Run the jobs that are due, keep their results in the work folder under `folder`, and write the report.

    `jobs` gets the data's folder, if `data` is set, and the work folder. `write` gets the results' folder.
    """
    args = suite_parser(module, about, data).parse_args()
    work = args.work.absolute()
    results = work / folder
    for name, measure in jobs(args.data, work) if data else jobs(work):
        if is_due(name, results, args.only):
            print(f"== {name}", flush=True)
            save_result(name, results, measure())
    if not args.only:
        write(results)
