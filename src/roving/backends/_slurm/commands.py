"""Running Slurm's commands. The whole site shares their controller, so they are run sparingly."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Iterable

from roving._errors import QueueFull, RovingError, Unreachable, UsageError

_SECONDS_TO_ANSWER = 120
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_OF_ANOTHER_CALL = ("SLURM_", "SQUEUE_", "SCANCEL_", "SRUN_", "SBATCH_ARRAY", "SBATCH_WAIT")
_OF_AN_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")
_SIGNS = (
    (Unreachable, "Unable to contact|Socket timed out|Zero Bytes|backup controller"),
    (QueueFull, "(Max|Grp)Submit"),
)


def environment() -> dict[str, str]:
    """An enclosing job's array index, binding, GPUs and scratch folder must not reach a new one."""
    dropped = _OF_ANOTHER_CALL + (_OF_AN_ALLOCATION if "SLURM_JOB_ID" in os.environ else ())
    return {k: v for k, v in os.environ.items() if k in _KEPT or not k.startswith(dropped)}


def run(*command: str, script: str = "", secrets: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            input=os.fsencode(script),
            capture_output=True,
            env=environment() | (secrets or {}),
            timeout=_SECONDS_TO_ANSWER,
            start_new_session=True,  # Whether Ctrl-C ends it is for its caller to say.
        )
    except FileNotFoundError:
        raise missing(command[0]) from None
    except subprocess.TimeoutExpired:
        raise Unreachable(
            f"Slurm did not answer `{command[0]}` in {_SECONDS_TO_ANSWER} s."
        ) from None
    if done.returncode:
        said = reason_in(done.stderr.decode(errors="replace")) or f"status {done.returncode}"
        kind = next((kind for kind, signs in _SIGNS if re.search(signs, said)), RovingError)
        raise kind(f"{command[0]}: {said}.")
    return os.fsdecode(done.stdout)


def missing(program: str) -> UsageError:
    if {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"} & os.environ.keys():
        return UsageError(
            f"This driver is in an image, which has no `{program}`. Use --workers-on local, or "
            "give the image only to the workers' target."
        )
    return UsageError(f"There is no `{program}` here. Run this on a login node of the cluster.")


def reason_in(said: str) -> str:
    lines = (re.sub(r"^\w+: (error: )?", "", line).strip(" .") for line in said.splitlines())
    return "; ".join(filter(None, lines))


def submit(options: list[str], script: str, secrets: dict[str, str] | None = None) -> str:
    """The new job's id. A site's wrapper may print more, and a federation adds its cluster."""
    said = run("sbatch", "--parsable", *options, script=script, secrets=secrets)
    if not (found := re.findall(r"(?m)^(\d+)(?:;.*)?$", said)):
        raise RovingError(f"sbatch gave no job's id: {said.strip()}")
    return str(found[-1])


def cancel(ids: Iterable[str]) -> None:
    if ids := list(ids):
        try:
            run("scancel", *ids)
        except Unreachable:
            raise
        except RovingError:
            pass  # Some had ended.


@functools.cache
def largest_array() -> int:
    config = ""
    with contextlib.suppress(RovingError):  # A site may keep it private.
        config = run("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1001))


def in_arrays(count: int) -> list[range]:
    size = largest_array() if count > 1 else 1
    return [range(first, min(first + size, count)) for first in range(0, count, size)]
