"""The command line of a set of benchmarks. It runs them one at a time, and continues where it was stopped."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Job = tuple[str, Callable[[], Any]]  # a name, which is also its result's path, and the call that measures it


def run_suite(
    module: str,
    about: str,
    folder: str,
    jobs: Callable[..., Iterable[Job]],
    write: Callable[[Path], None],
    data: bool = True,
) -> None:
    """`jobs` gets the data's folder, if it needs one, and the work folder. `write` gets the results'."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    if data:
        parser.add_argument("data", type=Path, help="the data sets that docs/benchmarks.md describes")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="run just these jobs, and write no report")
    args = parser.parse_args()
    work = args.work.absolute()
    for name, measure in jobs(args.data, work) if data else jobs(work):
        path = work / folder / f"{name}.json"
        if args.only and not any(Path(name).match(pattern) for pattern in args.only):
            continue
        if not path.exists() or not json.loads(path.read_text()).get("finished", True):
            print(f"== {name}", flush=True)
            result = measure()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(result, indent=1))
    if not args.only:
        write(work / folder)
