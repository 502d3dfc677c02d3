"""The options and the script of each request. Nothing here talks to Slurm.

Options go as arguments, since `#SBATCH` lines have no sure quoting. Scripts open their own logs,
since Slurm reads a `%` in a path as a pattern.
"""

import math
import os
import shlex
from collections.abc import Mapping, Sequence

from roving._config import Settings
from roving._config.resources import Resources
from roving._errors import UsageError
from roving._runner.bootstrap import HOST_VARIABLE, INDEX_VARIABLE
from roving._runner.common import RUN_STDIN
from roving.backends._options import words_of

CANNOT_SEE = 97
"""A script's status when its node lacks the folder that it is to log in."""

_ROVINGS_OWN = (
    "-a", "--array", "--wrap", "-W", "--wait", "--test-only", "--export", "-M", "--clusters",
    "--signal", "--requeue", "--no-requeue", "-o", "--output", "-e", "--error",
)  # fmt: skip
_OF_AN_IMAGE = "/", "/etc", "/opt", "/root", "/run", "/usr", "/var"
_SECONDS_OF_WARNING = 120
# Slurm's signal may come a minute early, which is too much of a short limit.
_SHORTEST_WARNED = 600


def refuse_rovings_own(settings: Settings) -> None:
    for word in words_of(settings.options.sbatch):
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        # Slurm takes the beginning of a long option for the whole.
        if flag.startswith("-") and any(own.startswith(flag) for own in _ROVINGS_OWN):
            raise UsageError(f"The setting `sbatch` cannot have {flag}, which Roving decides.")


def size(needs: Resources, gpu_type: str) -> list[str]:
    gres = ":".join(filter(None, ["gpu", gpu_type, str(needs.gpu)]))
    return [
        f"--cpus-per-task={math.ceil(needs.cpu or 1)}",
        *([f"--mem={needs.memory}M"] if needs.memory else []),
        *([f"--gres={gres}"] if needs.gpu else []),
    ]


def _batch(settings: Settings, name: str, needs: Resources, seconds: float) -> list[str]:
    options = settings.options
    named = {key: getattr(options, key) for key in ("partition", "account", "qos", "constraint")}
    named["time"] = math.ceil(seconds / 60)
    return [
        f"--job-name={name}",
        "--export=ALL",
        "--output=/dev/null",
        "--ntasks-per-node=1",
        *size(needs, options.gpu_type),
        *(f"--{key}={value}" for key, value in named.items() if value),
    ]


def options_of_workers(settings: Settings, name: str, needs: Resources) -> list[str]:
    """The pool replaces a lost worker, so Slurm is not to."""
    seconds = settings.options.worker_time or settings.time
    warning = math.ceil(min(_SECONDS_OF_WARNING, (seconds or math.inf) / 4))
    own = "--nodes=1", "--no-requeue", f"--signal=B:USR1@{warning}"
    return [*_batch(settings, name, needs, seconds), *own, *words_of(settings.options.sbatch)]


def options_of_drivers(settings: Settings, name: str, folder: str) -> list[str]:
    """The keeper minds a limit that it knows. The signal is for any other, and for preemption."""
    is_warned = not 0 < settings.time < _SHORTEST_WARNED
    return [
        *_batch(settings, name, settings.driver_resources, settings.time),
        f"--nodes={settings.nodes}",
        *["--no-kill"] * (settings.nodes > 1),
        "--requeue" if settings.requeue > 0 else "--no-requeue",
        *["--signal=B:USR1@60"] * is_warned,
        f"--comment=roving:{folder}",
        *words_of(settings.options.sbatch),
    ]


def of_workers(
    settings: Settings, folder: str, first: int, python: str, seen: Sequence[str] = ()
) -> str:
    """The program is read from a file that only its user can open, since it holds a key."""
    starter = shlex.join([*in_image(settings, seen), python, "-c", RUN_STDIN])
    return _lines(
        f"export {INDEX_VARIABLE}=$(({first} + ${{SLURM_ARRAY_TASK_ID:-0}}))",
        f"folder={shlex.quote(folder)}",
        f'exec >>"$folder/${INDEX_VARIABLE}.log" 2>&1 || exit {CANNOT_SEE}',
        *_set_up(settings),
        f'exec {starter} <"$folder/program"',
    )


def of_drivers(settings: Settings, folders: Sequence[str], keeper: list[str], code: str) -> str:
    """Its log is for what goes wrong before there is a run folder."""
    return _lines(
        f"folders=({' '.join(map(shlex.quote, folders))})",
        "folder=${folders[${SLURM_ARRAY_TASK_ID:-0}]}",
        f'exec >"$folder/log" 2>&1 || exit {CANNOT_SEE}',
        'rm -f "$folder/status"',
        *_set_up(settings),
        f"cd {shlex.quote(code)} || exit 2",
        f'exec {shlex.join(keeper)} "$folder/orders.json" $SECONDS >/dev/null',
    )


def to_enter(
    settings: Settings,
    search_path: Sequence[str],
    variables: Mapping[str, str],
    code: str,
    wrapper: Sequence[str],
) -> str:
    """Runs its arguments as a run's command was run."""
    return _lines(
        "{",
        ":",
        *_set_up(settings),
        "} >/dev/null",
        f"export PYTHONPATH={shlex.quote(':'.join(search_path))}${{PYTHONPATH:+:$PYTHONPATH}}",
        *(f"export {key}={shlex.quote(value)}" for key, value in variables.items()),
        f"cd {shlex.quote(code)}",
        f'exec {shlex.join(wrapper)} "$@"',
    )


def to_requeue(limit: int) -> list[str]:
    """It is given why the command was stopped. A signal counts only if it was a preemption's.

    An array's last task has the array's own id, by which all of its tasks would be requeued.
    A driver that was cut off may find the job restarted already: it is then its successor's.
    """
    script = f"""\
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
restarts=${{SLURM_RESTART_COUNT:-0}}
[ "$restarts" -lt {limit} ] || exit 1
record=$(scontrol -o show job "$job")
case "$1 $record" in time* | *" PreemptTime="[0-9]*) ;; *) exit 1 ;; esac
case "$record" in *" Restarts=$restarts "*) ;; *" Restarts="*) exit 0 ;; esac
exec scontrol requeue "$job"
"""
    return ["sh", "-c", script, "roving"]


def around(origins: Mapping[str, str]) -> list[str]:
    """The folders that an image must see: the code's, and the one above the working folder."""
    here = origins.get("code") or os.getcwd()
    above = os.path.dirname(here)
    # Mounting one of these would hide the image's own.
    hides = above in _OF_AN_IMAGE or above.startswith("/usr/") or bool({",", ":"} & set(above))
    return sorted({here, *origins.values(), *([] if hides else [above])})


def in_image(settings: Settings, folders: Sequence[str] = ()) -> list[str]:
    """What goes before a command. The home folder comes along, but not its packages."""
    if not settings.image:
        return []
    binds = [*(f"{folder}:{folder}" for folder in dict.fromkeys(folders)), *settings.volume]
    for bind in binds:
        if "," in bind or bind.count(":") > 1 + bind.endswith(":ro"):
            raise UsageError(f"Apptainer cannot mount {bind}, since a path has ',' or ':' in it.")
    return [
        "apptainer",
        "exec",
        "--no-eval",
        "--env=PYTHONNOUSERSITE=1",
        *["--nv"] * bool(settings.gpu or settings.worker_gpu),
        *(f"--bind={bind}" for bind in binds),
        *words_of(settings.options.apptainer),
        settings.image,
    ]


def _set_up(settings: Settings) -> list[str]:
    failed = "|| { echo %s >&2; exit 2; }"
    return [
        f"{{ {line}\n}} </dev/null {failed % shlex.quote(f'This set-up line failed: {line}')}"
        for line in settings.options.setup
        if line.strip() and not line.lstrip().startswith("#")
    ]


def _lines(*lines: str) -> str:
    head = (
        "#!/bin/bash",
        "trap '' USR1",  # Until there is a program that knows what it means.
        f"export {HOST_VARIABLE}=$SLURMD_NODENAME",
    )
    return "\n".join([*head, *lines, ""])
