"""The table that OpenAI's ES starter prints, under its names, for scripts that read it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from roving.rl._collect.evaluation import summarise_returns
from roving.rl._collect.evaluator import Episode

Row = Mapping[str, Any]


def columns(
    episodes: Sequence[Episode],
    evaluated: Sequence[Episode],
    row: Row,
    seconds: float,
    *,
    earlier_norm: float,
    gradient_norm: float,
    observed: int,
    reissued: int,
) -> dict[str, Any]:
    """Compute the columns for an iteration that took `seconds` and has the metrics `row`."""
    played = [episode for episode in episodes if not episode.failure]
    evaluation = summarise_returns(evaluated)
    ranks = np.searchsorted(
        np.sort([episode.reward for episode in played]),
        [episode.reward for episode in evaluated if not episode.failure],
    )
    results = len(episodes) + len(evaluated)
    workers = len({episode.worker for episode in (*episodes, *evaluated)})
    return {
        "EpRewMean": row["return_mean"],
        "EpRewStd": row["return_std"],
        "EpLenMean": row["length_mean"],
        "EvalEpRewMean": evaluation and evaluation.return_mean,
        "EvalEpRewStd": evaluation and evaluation.return_std,
        "EvalEpLenMean": evaluation and evaluation.length_mean,
        "EvalPopRank": float(ranks.mean() / len(played)) if evaluation and played else None,
        "EvalEpCount": evaluation.episodes if evaluation else 0,
        # The starter's two norms are sums of squares.
        "Norm": row["parameter_norm"] ** 2,
        "GradNorm": gradient_norm**2,
        "UpdateRatio": row["update_norm"] / earlier_norm if earlier_norm else None,
        "EpisodesThisIter": len(played),
        "EpisodesSoFar": row["episodes"],
        "TimestepsThisIter": sum(episode.steps for episode in played),
        "TimestepsSoFar": row["steps"],
        "UniqueWorkers": workers,
        "UniqueWorkersFrac": workers / results,
        "ResultsSkippedFrac": reissued / (results + reissued),
        "ObCount": observed,
        "TimeElapsedThisIter": round(seconds, 6),
        "TimeElapsed": row["seconds"],
    }


def as_text(rows: Iterable[Row]) -> str:
    """Draw a table for each row that has the starter's columns, the only ones with capitals."""
    lines = []
    for row in rows:
        cells = [
            f"| {name:<19} | {_number(value):<12} |" for name, value in row.items() if name[0] < "a"
        ]
        if cells:
            rule = "-" * len(cells[0])
            lines += [f"Iteration {row['iteration']}", rule, *cells, rule]
    return "".join(f"{line}\n" for line in lines)


def _number(value: float | None) -> str:
    return "nan" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"
