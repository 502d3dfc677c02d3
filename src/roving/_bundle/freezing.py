"""Unpacking a code bundle on a shared disk, as the snapshot that `_runner.frozen` reads.

A file that a recent snapshot has too is a hard link to that one. So it is stored once, and its
space is freed with the last run folder that has it.
"""

import contextlib
import hashlib
import io
import json
import os
import shlex
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roving._bundle.programs import source_of
from roving._runner import disk, frozen
from roving._runner.paths import json_of, partial_in
from roving._variables import home

_RECENT, _MOST_RECENT = "snapshots.json", 8
_DIGESTS = "digests.json"
_COPIED = "frozen", "copy_on_write", "paths"

_SITECUSTOMIZE = '''"""Python imports this as it starts, in a job that has frozen code."""
import importlib, os, sys

try:
    if sys.version_info >= (3, 8):
        importlib.import_module("_roving.frozen").install()
finally:
    # This file hides any other of its name.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError:
        pass
    sys.modules.setdefault(__name__, this)
'''

# Stands for `python` in scripts, where `PYTHONPATH=. python train.py` would drop the hooks.
_PYTHON = """#!/bin/sh
hooks=@HOOKS@
case :${PYTHONPATH-}: in
*:"$hooks":*) ;;
*) export PYTHONPATH="$hooks${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
set -f
IFS=:
for folder in $PATH; do
    case $folder in */hooks/bin) continue ;; esac
    [ -f "$folder/${0##*/}" ] && [ -x "$folder/${0##*/}" ] && exec "$folder/${0##*/}" "$@"
done
echo "${0##*/}: not found" >&2
exit 127
"""

# Bash reads this before each script. Its traps run before each of the script's commands.
_BASH = """[ -z "${@OWN@-}" ] || . "$@OWN@"

# Puts the hooks back, after the script has set PYTHONPATH or activated an environment.
_roving_hook() {
    local hooks=@HOOKS@
    case :${PYTHONPATH-}: in
    *:"$hooks":*) ;;
    *) export PYTHONPATH="$hooks${PYTHONPATH:+:$PYTHONPATH}" ;;
    esac
    case $1 in *PYTHONPATH=*python*) PATH=$hooks/bin:${PATH#"$hooks/bin:"} ;; esac
}

# If the script has been edited, runs its frozen copy instead, from beside it.
_roving_freeze() {
    local path copy= stand_in
    case $0 in *@STAND_IN@) rm -f -- "$0"; return 0 ;; esac
    [ -f "$0" ] || return 0
    path=$(CDPATH= cd -P -- "$(dirname -- "$0")" && printf %s "$PWD")/${0##*/}
    case $path in
@CASES@
    esac
    [ -f "$copy" ] && [ "$(<"$copy")" != "$(<"$0")" ] || return 0
    stand_in=${path%/*}/.${0##*/}.$$$RANDOM@STAND_IN@
    cp -- "$copy" "$stand_in" 2>/dev/null || stand_in=$copy
    exec "$BASH" "-h${-//[^eux]/}" "$stand_in" "$@"
}

trap '_roving_freeze "$@" || :
trap "{ _roving_hook \\"\\$BASH_COMMAND\\" \\"\\$_\\"; } 2>/dev/null" DEBUG' DEBUG
"""


def lay_out(bundle: bytes, manifest: Mapping[str, Any], folder: str) -> None:
    """Make the snapshot `folder`. With no manifest, it has only Roving and the job's own files."""
    partial = partial_in(os.path.dirname(folder))
    os.makedirs(partial)
    try:
        Path(partial, ".rovingignore").write_text("*\n")
        digests = _unpack(bundle, partial)
        Path(partial, _DIGESTS).write_text(json.dumps(digests))
        if manifest:
            Path(partial, frozen.MANIFEST).write_text(json.dumps(manifest))
            _write_hooks(Path(partial, frozen.HOOKS), folder, manifest["origins"])
        disk.rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    recent = [folder, *(each for each in _recent() if each != folder)][:_MOST_RECENT]
    with contextlib.suppress(OSError):  # It only saves space.
        os.makedirs(home(), 0o700, exist_ok=True)
        disk.write_json(os.path.join(home(), _RECENT), recent)


def is_snapshot(folder: str) -> bool:
    """Whether `lay_out` made this folder."""
    return all(os.path.exists(os.path.join(folder, name)) for name in (".rovingignore", _DIGESTS))


def _recent() -> list[str]:
    try:
        return [*filter(os.path.isdir, json_of(os.path.join(home(), _RECENT), []))]
    except (OSError, ValueError, TypeError):
        return []


def _unpack(bundle: bytes, folder: str) -> dict[str, str]:
    """Write the files read-only, since others share them. Return a name for each digest."""
    stored: dict[str, list[str]] = {}
    for earlier in _recent():
        with contextlib.suppress(OSError, ValueError):
            for digest, name in json_of(os.path.join(earlier, _DIGESTS), {}).items():
                stored.setdefault(digest, []).append(os.path.join(earlier, name))
    digests = {}
    with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
        for member in archive:
            path = Path(folder, member.name)
            (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
            if member.issym():
                path.symlink_to(member.linkname)
            elif file := archive.extractfile(member):
                content, mode = file.read(), member.mode & 0o555
                digest = f"{hashlib.sha256(content).hexdigest()}-{mode:o}"
                digests[digest] = member.name
                if not any(_link(each, path, content) for each in stored.get(digest, ())):
                    with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as copy:
                        copy.write(content)
    return digests


def _link(earlier: str, path: Path, content: bytes) -> bool:
    """Link to an earlier copy, and say whether that worked. It may have been edited."""
    with contextlib.suppress(OSError):
        if Path(earlier).read_bytes() == content:
            os.link(earlier, path)
            return True
    return False


def _write_hooks(hooks: Path, snapshot: str, origins: Mapping[str, str]) -> None:
    """Write the hooks for Python and Bash, which must work without Roving."""
    cases = []
    for name, origin in origins.items():
        prefix, copy = shlex.quote(os.path.join(origin, "")), shlex.quote(f"{snapshot}/{name}/")
        cases.append(f"    {prefix}*) copy={copy}${{path#{prefix}}} ;;")
    hooks_folder = shlex.quote(os.path.join(snapshot, frozen.HOOKS))
    bash = _BASH.replace("@OWN@", frozen.BASH_VARIABLE).replace("@STAND_IN@", frozen.STAND_IN)
    files = {
        "sitecustomize.py": _SITECUSTOMIZE,
        "_roving/__init__.py": "",
        **{f"_roving/{name}.py": source_of(f"roving._runner.{name}") for name in _COPIED},
        "roving.bash": bash.replace("@HOOKS@", hooks_folder).replace("@CASES@", "\n".join(cases)),
        "bin/python": _PYTHON.replace("@HOOKS@", hooks_folder),
        "bin/python3": _PYTHON.replace("@HOOKS@", hooks_folder),
    }
    for name, text in files.items():
        (hooks / name).parent.mkdir(exist_ok=True)
        mode = 0o777 if name.startswith("bin/") else 0o666
        with open(os.open(hooks / name, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(os.fsencode(text))
