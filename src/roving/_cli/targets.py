"""The verbs that act on a target: `up`, `down` and `doctor`."""

import sys
import textwrap
from typing import Annotated

from typer import Option

from roving._cli.launch import Options, Target, registry_for_all, settings_in
from roving._cli.output import JsonFlag, show_result
from roving._runs import provision
from roving._runs.doctor import examine


def up(target: Target, options: Options = None, as_json: JsonFlag = False) -> None:
    """Prepare a target for this project, without starting a run.

    This does what `run --up` does, and also builds the project's image where jobs need one.
    """

    provision.up(target, registry_for_all | settings_in(options))
    show_result({"target": target}, f"{target} is ready.", as_json=as_json)


def down(target: Target, options: Options = None, as_json: JsonFlag = False) -> None:
    """Remove what `up` put on a target's hosts. Run folders stay."""

    removed = provision.down(target, settings_in(options))
    text = "\n".join(f"Removed {name}." for name in removed) or "There was nothing to remove."
    show_result({"removed": removed}, text, as_json=as_json)


def doctor(
    on: Annotated[
        str | None, Option(metavar="TARGET", help="The backend or target to try.")
    ] = None,
    volume: Annotated[
        list[str] | None,
        Option("--volume", "-v", metavar="SRC[:DEST][:ro]", help="Try writing to it."),
    ] = None,
    gpu: Annotated[str | None, Option(metavar="N", help="Ask for N GPUs, and list them.")] = None,
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="Try this image.")] = None,
    queue: Annotated[
        str | None, Option(metavar="NAME", help="Try this Slurm partition or Kueue queue.")
    ] = None,
    env: Annotated[
        list[str] | None,
        Option("--env", "-e", metavar="KEY[=VALUE]", help="Set a variable in the job."),
    ] = None,
    options: Options = None,
    as_json: JsonFlag = False,
) -> None:
    """Try a target with a small job, and say how to fix what would go wrong there.

    The doctor checks your access, starts a worker as a run would (on SSH, one on each host), and
    waits up to five minutes for it. It compares that worker's Python, packages and CPU features
    with this machine's. It also reports GPUs, folders that cannot be written, packages that hide
    other versions, and how many workers fill a machine where jobs get whole ones.

    Every job checks versions as it starts, too. Another minor version of Python is refused, and
    another version of a package that the driver has imported is a warning.

    The exit status is 1 if there is a problem, and 0 if there are only warnings.
    """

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
