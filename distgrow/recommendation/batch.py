"""Write recommendations from a model that is sharded over workers."""

from typing import Any

from distgrow.catalog.team import Team
from distgrow.files import Location
from distgrow.recommendation.model import Model
from distgrow.recommendation.writer import write
from distgrow.run.folder import Run


def recommend(run: Run, team: Team, out: Location, request: dict[str, Any], reranker: Location | None) -> int:
    """Every worker searches its shard for every user. The first writes, and returns the number of rows."""
    tables = Model(run, team, Run(reranker) if reranker else None).stream(**request)
    rows = sum(map(len, tables)) if team.rank else write(tables, out)
    team.wait()
    return rows
