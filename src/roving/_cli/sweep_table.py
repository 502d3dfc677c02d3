"""Printing a sweep's table: its runs, and with `--over` its groups."""

from collections.abc import Mapping

from roving._cli.output import show_result, table
from roving._errors import unknown
from roving._messages import notice
from roving._sweeps.results import Table

_METRICS_SHOWN = 6


def show_table(ranked: Table, facts: Mapping[str, object], as_json: bool) -> None:
    """Print the table. As JSON it has `facts` too."""
    metric, names = ranked.ranking.metric, ranked.metric_names
    if metric and metric not in names:
        notice(str(unknown("metric", metric, names)) if names else f"No run logged {metric}.")
    elif ranked.groups and not metric:
        notice("--over has no metric to take the mean of. Run the same command with a --metric.")
    content = {
        **facts,
        **ranked.ranking._asdict(),
        "runs": [row._asdict() for row in ranked.rows],
        "groups": [group._asdict() for group in ranked.groups],
    }
    text = _of_groups(ranked) if ranked.groups and metric else _of_runs(ranked)
    show_result(content, text, as_json=as_json)


def _of_runs(ranked: Table) -> str:
    rows, keys, metric = ranked.rows, ranked.parameter_names, ranked.ranking.metric
    names = sorted(ranked.metric_names, key=lambda name: name != metric)[:_METRICS_SHOWN]
    lineage = ["COPY OF"] if any(row.parent for row in rows) else []
    lines = []
    for row in rows:
        values = [*map(row.parameters.get, keys), *map(row.metrics.get, names)]
        lines.append([row.run, row.state, *map(brief, values)])
        if lineage:
            lines[-1].append(row.parent and f"{row.parent} at {row.first_steps:,} steps")
    return table(["RUN", "STATE", *keys, *map(brief, names), *lineage], lines)


def _of_groups(ranked: Table) -> str:
    keys, lines = list(ranked.groups[0].parameters), []
    for group in ranked.groups:
        count, total = group.results, len(group.runs)
        values = [*map(group.parameters.get, keys), group.mean, group.std]
        counted = str(count) if count == total else f"{count} of {total}"
        lines.append([*map(brief, values), counted, group.state, ",".join(group.runs)])
    return table(
        [*keys, f"MEAN {brief(ranked.ranking.metric)}", "STD", "COUNT", "STATE", "RUNS"], lines
    )


def brief(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
    return "".join(c if c.isprintable() else " " for c in text)[:40]
