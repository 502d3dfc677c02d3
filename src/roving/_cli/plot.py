"""`roving plot`"""

from typing import Annotated

from typer import Argument, Option

from roving._cli.output import JsonFlag, show_result


def plot(
    runs: Annotated[
        list[str],
        Argument(metavar="RUN...", help="Runs, sweeps or folders of runs.", show_default=False),
    ],
    metric: Annotated[
        str | None, Option(metavar="KEY", help="By default, the evaluation return.")
    ] = None,
    x: Annotated[
        str | None, Option("--x", metavar="KEY", help="By default, steps. Try seconds.")
    ] = None,
    title: Annotated[
        str | None, Option(metavar="TEXT", help="By default, the environment.")
    ] = None,
    out: Annotated[
        str, Option("--to", "--out", metavar="FILE", help="A .png, .svg or .pdf file.")
    ] = "plot.png",
    as_json: JsonFlag = False,
) -> None:
    """Draw learning curves, with a band over seeds."""
    from roving.rl._viz.plot import plot as draw

    path, chart = draw(runs, out, metric=metric, x=x, title=title)
    curves = [
        {"environment": curve.environment or None, "label": curve.label, "runs": len(curve.seeds)}
        for curve in chart.curves
    ]
    facts = {"path": str(path), "metric": chart.metric, "x": chart.x, "curves": curves}
    show_result(facts, f"Drew {chart.metric} against {chart.x} in {path}", as_json=as_json)
