"""The time to read Brunch's raw log, for `distgrow prepare` and for pandas with RecTools."""

import json
import shutil
import subprocess
from pathlib import Path

from benchmarks.pages import Results
from benchmarks.peers.search import peer_python
from benchmarks.runs import fresh
from benchmarks.tasks import SOURCES
from benchmarks.timing import ROOT, command, seconds_of


def measure(data: Path, work: Path) -> Results:
    log = (data / SOURCES["brunch"]).absolute()
    peer = [peer_python("rectools", work), ROOT / "benchmarks" / "peers" / "rectools_reading.py", log]
    attempts = [json.loads(subprocess.check_output(peer)) for _ in range(2)]
    rectools = min(attempts, key=lambda attempt: attempt["whole"])

    out = work / "prepared"
    ours = seconds_of(
        lambda: command("-m", "distgrow", "prepare", log, "--out", fresh(out)), budget=0, least=2
    )
    shutil.rmtree(out)
    return {"ours": ours, **rectools}
