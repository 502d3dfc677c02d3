"""What Docker and Kubernetes have in common: the inside of a container."""

import json
import os
import shlex
from typing import Any

from roving._backends import errands
from roving._backends.launcher import WORK, DriverSpec

INBOX = "/roving"
"""What a driver's job is sent."""

# Kubernetes holds a megabyte in a Secret.
_PART_BYTES = 960 << 10
_ENTRY = f"""\
if [ -f {INBOX}/secrets ]; then . {INBOX}/secrets; rm {INBOX}/secrets; fi
if python3 -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
  exec python3 -I {INBOX}/keeper.zip {INBOX}/orders.json
fi
echo 'Roving: the image has no python3, so there is no run folder.' >&2
mkdir -p {WORK} && cat {INBOX}/parcel-* | tar -xzf - -C {WORK} || exit
if [ -d {WORK}/code ]; then cd {WORK}/code; fi
exec "$@"
"""
_ENTER_PROJECT = f"""\
for parcel in {WORK} {WORK}-*; do
  [ -f "$parcel/lib" ] || continue
  export PYTHONPATH="$parcel/lib${{PYTHONPATH:+:$PYTHONPATH}}"
  export PATH="$parcel/bin:$PATH"
  cd "$parcel/code" 2>/dev/null
  break
done
exec "$@"
"""


def entry(spec: DriverSpec) -> list[str]:
    return ["sh", "-c", _ENTRY, "roving", *spec.command]


def in_project(command: list[str]) -> list[str]:
    return ["sh", "-c", _ENTER_PROJECT, "roving", *command]


def inbox(spec: DriverSpec, parcel_path: str = "", **orders: Any) -> dict[str, bytes]:
    """The files of `INBOX`. The parcel is among them, unless the job finds it at a path."""
    if not spec.command:
        return {}
    starts = range(0, 0 if parcel_path else len(spec.parcel), _PART_BYTES)
    parts = {f"parcel-{n:04d}": spec.parcel[at : at + _PART_BYTES] for n, at in enumerate(starts)}
    paths = [parcel_path] if parcel_path else [f"{INBOX}/{name}" for name in parts]
    text = json.dumps({**spec.orders, "work": WORK, "parcel": paths, **orders})
    return {"keeper.zip": errands.keeper(), "orders.json": text.encode(), **parts}


def as_exports(variables: dict[str, str]) -> bytes:
    return os.fsencode("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))


def user_and_group(setting: str) -> tuple[int, int]:
    """By default the caller's, who then owns the files that jobs leave."""
    if not setting:
        return os.getuid(), os.getgid()
    user, _, group = setting.partition(":")
    return int(user), int(group or user)


def identity(user: int) -> dict[str, str]:
    """An image has no account for the user, and libraries look for a name and a home."""
    return {"HOME": "/tmp", "USER": "roving"} if user else {}
