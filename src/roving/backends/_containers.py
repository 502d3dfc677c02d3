"""What Docker and Kubernetes have in common: the files and shell scripts inside a container."""

import os
import shlex
from typing import Any

from roving._config import Settings
from roving._runner.changes import FILES, MANIFEST
from roving._runner.common import RUNNER_FILE, SPEC_FILE
from roving.backends import DriverSpec, job_runner_files

WORK = "/tmp/roving"
"""The job runner's folder in a container."""
INBOX = "/roving"
"""The folder of the files that a driver's job is sent."""
PACKAGES = "/roving-packages"
"""The folder from which a pod installs its packages, where no image has them."""
INSTALLED = "/roving-installed"
"""The folder in which a pod installs them."""

FIRST = "first.py"
"""A program in `INBOX` that runs before the job runner. By exiting with 137 it ends the job."""
# GKE mounts the GPU's driver here, and leaves it to the image to search there.
_NVIDIA = "/usr/local/nvidia"
FIND_GPU_DRIVER = f"""\
import os
for key, folder in ("LD_LIBRARY_PATH", "{_NVIDIA}/lib64"), ("PATH", "{_NVIDIA}/bin"):
    if os.path.isdir(folder) and folder not in os.environ.get(key, ""):
        os.environ[key] = ":".join(filter(None, (os.environ.get(key), folder)))
""".encode()
"""Python source that lets a job's children find that driver, in an image that may have no shell."""

# Kubernetes holds a megabyte in a Secret.
_PART_BYTES = 960 << 10
_ACTIVATE = f"""\
if [ -d {_NVIDIA}/bin ]; then export PATH="$PATH:{_NVIDIA}/bin"; fi
if [ -d {_NVIDIA}/lib64 ]; then
  export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{_NVIDIA}/lib64"
fi
if [ -d {INSTALLED}/python ]; then export PATH="{INSTALLED}/python/bin:$PATH"; fi
if [ -d {INSTALLED}/python/conda-meta ]; then export CONDA_PREFIX={INSTALLED}/python; fi"""
_INSTALL = f"""\
. {PACKAGES}/variables
cd "$(mktemp -d)" && cat {PACKAGES}/archive-* | tar -xzmf - --no-same-owner || exit
UV_NO_CACHE=1 exec python3 -I installer.py --system-site-packages {INSTALLED}/python
"""
_ENTRY = f"""\
{_ACTIVATE}
if [ -f {INBOX}/secrets ]; then . {INBOX}/secrets; rm {INBOX}/secrets; fi
if python3 -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
  if [ -f {INBOX}/{FIRST} ]; then python3 -I {INBOX}/{FIRST}; [ $? != 137 ] || exit 137; fi
  exec python3 -I {INBOX}/{RUNNER_FILE} {INBOX}/{SPEC_FILE}
fi
echo 'Roving: the image has no python3, so there is no run folder.' >&2
mkdir -p {WORK} && cat "${{parcel:-{INBOX}/parcel-}}"* | tar -xzf - -C {WORK} || exit
if [ -d {WORK}/code ]; then cd {WORK}/code; fi
if [ -z "$stash" ] || [ "$PWD" = / ] || [ "$PWD" = /tmp ]; then exec "$@"; fi
# Renaming keeps a file's time, so a second link to each shipped file shows what has moved.
shipped={WORK}/shipped; mkdir $shipped
if [ "$PWD" = {WORK}/code ]; then cp -RPl . $shipped || exit; fi
touch {WORK}/began; sleep 0.02  # File times come from a coarse clock.
"$@" & command=$!
trap 'kill -TERM $command' TERM
until wait $command; status=$?; ! kill -0 $command 2>/dev/null; do :; done
changed() {{
  find . ! -type d -newer {WORK}/began
  [ "$PWD" != {WORK}/code ] || find . ! -type d ! -newer {WORK}/began | while IFS= read -r file; do
    if [ -L "$file" ]; then [ "$(readlink "$file")" = "$(readlink "$shipped/$file")" ]
    else [ ! -f "$file" ] || [ "$file" -ef "$shipped/$file" ]
    fi || printf '%s\\n' "$file"
  done
}}
has() {{ [ -e "$1" ] || [ -L "$1" ]; }}
deleted() {{
  [ $has_failed = 0 ] && [ -d "$PWD" ] || return
  (cd $shipped && find .) | while IFS= read -r file; do
    if has "$file" || ! has "$shipped/$file"; then continue; fi
    above=${{file%/*}}
    until [ "$above" = . ] || has "$above"; do above=${{above%/*}}; done
    [ -x "$above" ] || [ -f "$above" ] || continue  # It may only be out of sight.
    rest=${{file#./}} name=  # For JSON, each quote and backslash gets a backslash.
    while plain=${{rest%%[\\"\\\\]*}}; [ "$plain" != "$rest" ]; do
      rest=${{rest#"$plain"}}; name=$name$plain\\\\${{rest%"${{rest#?}}"}}; rest=${{rest#?}}
    done
    printf '%s"%s": ""' "$comma" "$name$rest"; comma=,
  done
}}
mkdir -p "$stash/{FILES}" && changed | while IFS= read -r file; do
  mkdir -p "$stash/{FILES}/${{file%/*}}" && cp -Pp "$file" "$stash/{FILES}/$file" || exit
done; has_failed=$?
printf '{{"deleted": {{%s}}}}' "$(comma=; deleted)" > "$stash/{MANIFEST}" || exit
exit $((has_failed ? 1 : status))
"""
_ENTER_PROJECT = f"""\
{_ACTIVATE}
for parcel in {WORK} {WORK}-*; do
  [ -f "$parcel/lib" ] || continue
  export PYTHONPATH="$parcel/lib${{PYTHONPATH:+:$PYTHONPATH}}"
  export PATH="$parcel/bin:$PATH"
  cd "$parcel/code" 2>/dev/null
  break
done
exec "$@"
"""


def entry(spec: DriverSpec, bundle_path: str = "") -> list[str]:
    """Return a driver container's command, which starts the job runner.

    In an image with no Python, the shell itself runs the command and stashes its changes.
    """
    places = f"stash={shlex.quote(spec.runner['stash'])} parcel={shlex.quote(bundle_path)}"
    script = f"{places}\n{_ENTRY}"
    return ["sh", "-c", script, "roving", *spec.command]


def may_vanish(settings: Settings, spec: DriverSpec) -> bool:
    """Whether `--down` can have the engine remove a job as it ends, since it holds no only copy."""
    has_volume = any(not volume.read_only for volume in settings.volumes)
    return (
        settings.down and settings.detach and (has_volume or settings.discard or not spec.command)
    )


def in_project(command: list[str]) -> list[str]:
    """Wrap a command so that it runs in the container's copy of the project."""
    return ["sh", "-c", _ENTER_PROJECT, "roving", *command]


def with_packages(command: list[str]) -> list[str]:
    """Wrap a command so that it finds the packages that its pod has installed."""
    return ["sh", "-c", f'{_ACTIVATE}\nexec "$@"', "roving", *command]


def install() -> list[str]:
    """Return the command that installs the packages of `PACKAGES` in `INSTALLED`."""
    return ["sh", "-c", _INSTALL]


def packages(archive: bytes, netrc: str, variables: dict[str, str]) -> dict[str, bytes]:
    """Return the files of `PACKAGES`."""
    exports = as_exports({**variables, "NETRC": f"{PACKAGES}/netrc"} if netrc else variables)
    return {"variables": exports, "netrc": netrc.encode(), **_parts("archive", archive)}


def _parts(name: str, data: bytes) -> dict[str, bytes]:
    starts = range(0, len(data), _PART_BYTES)
    return {f"{name}-{n:04d}": data[at : at + _PART_BYTES] for n, at in enumerate(starts)}


def inbox(spec: DriverSpec, bundle_path: str = "", **more: Any) -> dict[str, bytes]:
    """Return the files of `INBOX`. `more` is added to the job's `RunnerSpec`.

    The code bundle is among them, unless the job finds it at `bundle_path`.
    """
    if not spec.command:
        return {}
    parts = {} if bundle_path else _parts("parcel", spec.bundle)
    paths = [bundle_path] if bundle_path else [f"{INBOX}/{name}" for name in parts]
    whole = {**spec.runner, "work": WORK, "bundle": paths, **more}
    return job_runner_files(whole) | parts


def as_exports(variables: dict[str, str]) -> bytes:
    """Return a shell script that exports these variables."""
    return os.fsencode("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))


def user_and_group(setting: str) -> tuple[int, int]:
    """Return the ids that a container runs as: by default the caller's, who owns its files."""
    if not setting:
        return os.getuid(), os.getgid()
    user, _, group = setting.partition(":")
    return int(user), int(group or user)


def identity(user: int) -> dict[str, str]:
    """Return a name and a home for a user who has no account in the image, as libraries expect."""
    return {"HOME": "/tmp", "USER": "roving"} if user else {}
