"""The verbs that act on a target: `up`, `down` and `doctor`."""

import sys
import textwrap
from typing import Annotated

from typer import Option

from roving._cli.launch import On, Options, Target, registry_for_all, settings_in
from roving._cli.output import JsonFlag, show_result


def up(target: Target, options: Options = None, as_json: JsonFlag = False) -> None:
    """Provision a target for this project: a venv on each host, or an image."""
    from roving._runs import provision

    provision.up(target, registry_for_all | settings_in(options))
    show_result({"target": target}, f"{target} is ready.", as_json=as_json)


def down(target: Target, options: Options = None, as_json: JsonFlag = False) -> None:
    """Remove what `up` put on a target's hosts. Run folders stay."""
    from roving._runs import provision

    removed = provision.down(target, settings_in(options))
    text = "\n".join(f"Removed {name}." for name in removed) or "There was nothing to remove."
    show_result({"removed": removed}, text, as_json=as_json)


def doctor(
    on: On = None,
    volume: Annotated[
        list[str] | None, Option("--volume", "-v", metavar="SRC[:DEST][:ro]", help="Try it too.")
    ] = None,
    gpu: Annotated[str | None, Option(metavar="N", help="Ask for GPUs, to see them.")] = None,
    image: Annotated[str | None, Option(metavar="I", help="Try this image.")] = None,
    queue: Annotated[
        str | None, Option(metavar="Q", help="Try this queue of Kueue's, or partition of Slurm's.")
    ] = None,
    env: Annotated[
        list[str] | None, Option("--env", "-e", metavar="KEY[=VALUE]", help="Set it in the job.")
    ] = None,
    options: Options = None,
    as_json: JsonFlag = False,
) -> None:
    """Try a target with a small job, and say what would go wrong there."""
    from roving._runs.doctor import examine

    given = {"volume": volume, "worker_gpu": gpu, "image": image, "queue": queue, "env": env}
    given = {key: value for key, value in given.items() if value}
    findings = examine(on, {**registry_for_all, **settings_in(options), **given})
    lines = []
    for finding in findings:
        text = f"{finding.topic}: {finding.text}"
        if finding.fix:
            text += f"\nFix: {finding.fix}"
        lines.append(f"{finding.level:<8}" + textwrap.indent(text, " " * 10).lstrip())
    show_result([finding._asdict() for finding in findings], "\n".join(lines), as_json=as_json)
    sys.exit(int(any(finding.level == "problem" for finding in findings)))
