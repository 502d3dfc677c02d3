"""Collecting what a run has written in its `workspace`, once its command has ended.

The files of a sweep's run move to its run folder, and those of any other run to the user's folder.
No file that someone else wrote is replaced: the run's then goes to `conflicts/`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from typing import Any

from roving._runner import changes, disk
from roving._runner.copy_on_write import STATE
from roving._runner.frozen import below, is_source

FOLDER, CONFLICTS = ".work", "conflicts"
RECEIPTS = ".files.json"
"""A file in the run folder that says where each file of the workspace went, or "" if deleted."""
_WARNINGS = "logs/.warnings.json"
_MOST_WARNINGS = 5
_ROVINGS_OWN = re.compile(
    r"""run\.json | metrics\.jsonl | events\.jsonl | (attempts|earlier|conflicts|\.work)(/.*)?
    | \.files\.json | logs/(output-\d+\.log|job-.*\.log|driver-\d+\.log|\..*)""",
    re.VERBOSE,
)


def collect(run_folder: str) -> list[str]:
    """Move the changes out of the workspace, remove it, and return notices for the user.

    If it is cut off or fails, the rest stays in the workspace, and it can be called again.
    """
    top, notices = os.path.join(run_folder, FOLDER), []
    if state := read_json(os.path.join(top, STATE)):
        workspace = os.path.join(top, state["workspace"])
        renamed = _copy_renamed_links(workspace, state)
        if state["is_apart"]:
            notices += _move_to_run_folder(workspace, run_folder, state)
        else:
            notices += _move_to_users_folder(workspace, run_folder, state, renamed)
        notices += _move_neighbours(top, workspace, run_folder, state)
        shared = [
            f"{name} has changed in {state['origin']} while a run went. The runs share it, since "
            "it is not copied for each, so have the command write in roving.run_dir()."
            for name, before in state["shared"].items()
            if signature(os.path.join(state["origin"], name), follows=True) != before
        ][:_MOST_WARNINGS]
        if shared:
            notices += shared
            os.makedirs(os.path.join(run_folder, "logs"), exist_ok=True)
            disk.write_whole(os.path.join(run_folder, _WARNINGS), json.dumps(shared).encode())
        os.unlink(os.path.join(top, STATE))
    if os.path.isdir(os.path.join(top, "root")):  # With --out, the user may have such a folder.
        shutil.rmtree(top, ignore_errors=True)
    return notices


def snapshot_of(run_folder: str) -> str:
    """Return the snapshot of the workspace in this run folder, which names its run, or ""."""
    try:
        return str(read_json(os.path.join(run_folder, FOLDER, STATE)).get("snapshot", ""))
    except OSError:  # It is another user's.
        return ""


def take_warnings(run_folder: str) -> list[str]:
    """Return, once each, the findings of `collect` that may spoil the whole sweep."""
    try:
        with open(path := os.path.join(run_folder, _WARNINGS), encoding="utf-8") as file:
            warnings: list[str] = json.load(file)
    except FileNotFoundError:
        return []
    os.unlink(path)
    return warnings


def _walk(workspace: str, state: dict[str, Any]) -> Iterator[tuple[str, os.stat_result]]:
    """Yield a workspace's entries. Only a sweep's run leaves out its caches."""
    if state["is_apart"]:
        yield from changes.walk(workspace)
        return
    for folder, folders, files in os.walk(workspace):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in folders + files):
            facts = os.lstat(path)
            if stat.S_IFMT(facts.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                yield os.path.relpath(path, workspace), facts


def _changes(workspace: str, state: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield each new or changed file and each new empty folder, and whether it is a folder."""
    for name, facts in _walk(workspace, state):
        path, original = os.path.join(workspace, name), os.path.join(state["origin"], name)
        if stat.S_ISDIR(facts.st_mode):
            if not (os.path.isdir(original) or os.listdir(path)):
                yield name, True
        elif name != STATE and not _is_link_to(original, path):
            unchanged = state["placed"].get(name), signature(original)  # It may be a hard link.
            if signature(path) not in unchanged:
                yield name, False


def _is_link_to(original: str, path: str) -> bool:
    return os.path.islink(path) and os.readlink(path) == original


def _renamed_links(workspace: str, state: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the path and the old name of each renamed link that stands for a copy."""
    links = set(state["links"])
    for name, facts in _walk(workspace, state) if links else ():
        if stat.S_ISLNK(facts.st_mode):
            old = below(state["origin"], os.readlink(path := os.path.join(workspace, name)))
            if old and old != name and not links.isdisjoint([*folders_above(old), old]):
                yield path, old


def folders_above(name: str) -> Iterator[str]:
    """Return each folder on the way to a relative path, outermost first."""
    return itertools.accumulate(name.split("/")[:-1], os.path.join)


def _copy_renamed_links(workspace: str, state: dict[str, Any]) -> set[str]:
    """Replace renamed links to files by copies, and return the old names of those that remain.

    After `mv last.pt previous.pt`, the link would lead to whatever next has the old name.
    """
    remaining = set()
    for path, old in list(_renamed_links(workspace, state)):
        original = os.path.join(state["origin"], old)
        if os.path.isfile(original) and not _is_link_to(original, os.path.join(workspace, old)):
            shutil.copy2(original, partial := f"{path}.roving-partial")
            disk.rename(partial, path)
        else:
            remaining.add(old)
    return remaining


def _move_to_users_folder(
    workspace: str, run_folder: str, state: dict[str, Any], renamed: set[str]
) -> list[str]:
    originals, notices = state["originals"], []
    if gone := [name for name in originals if not os.path.lexists(os.path.join(workspace, name))]:
        more = f" and {len(gone) - 1} more" if gone[1:] else ""
        notices.append(f"This run deleted {gone[0]}{more} from its copy. Your folder keeps them.")
    # What replaces a file in a linked folder is the job's work, unless it has renamed the folder.
    linked = set(state["links"]) - renamed
    for name, _ in list(_changes(workspace, state)):
        path, target = os.path.join(workspace, name), os.path.join(state["origin"], name)
        _keep_link_whole(path, workspace)
        before = originals.get(name, [])
        is_unchanged = bool(before) and signature(target)[: len(before)] == before
        is_in_linked = not linked.isdisjoint(folders_above(name))
        notices += _move_out(path, target, run_folder, is_unchanged or is_in_linked)
    for path in filter(is_source, state["edited"]):  # Or `make` would take this build for theirs.
        with contextlib.suppress(OSError):
            os.utime(path)
    return notices


def _move_to_run_folder(workspace: str, run_folder: str, state: dict[str, Any]) -> list[str]:
    receipts_path = os.path.join(run_folder, RECEIPTS)
    receipts = read_json(receipts_path)
    receipts = {k: v for k, v in receipts.items() if v and os.path.lexists(f"{run_folder}/{v}")}
    for name in state["data"]:
        if not os.path.lexists(os.path.join(workspace, name)):
            receipts.setdefault(name, "")
    moves, notices = [], []
    for name, is_folder in _changes(workspace, state):
        if is_folder:
            if not _ROVINGS_OWN.fullmatch(name):
                with contextlib.suppress(OSError):
                    os.makedirs(os.path.join(run_folder, name), exist_ok=True)
            continue
        receipts[name] = name
        if _ROVINGS_OWN.fullmatch(name) or not _has_room(run_folder, name):
            receipts[name] = free_name(run_folder, os.path.join(CONFLICTS, name))
            notices.append(f"The run folder has its own {name}, so this one is {receipts[name]}.")
        moves.append((os.path.join(workspace, name), os.path.join(run_folder, receipts[name])))
    if receipts or os.path.exists(receipts_path):
        disk.write_whole(receipts_path, json.dumps(receipts).encode())
    for path, target in moves:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        _keep_link_whole(path, workspace)
        disk.rename(path, target)
    return notices


def _keep_link_whole(path: str, workspace: str) -> None:
    """Make a link such as `latest.pt` relative, if its target's path is in the workspace."""
    for spelling in (workspace, os.path.realpath(workspace)):
        if os.path.islink(path) and (name := below(spelling, os.readlink(path))) is not None:
            os.unlink(path)
            os.symlink(os.path.relpath(os.path.join(workspace, name), os.path.dirname(path)), path)


def _move_neighbours(top: str, workspace: str, run_folder: str, state: dict[str, Any]) -> list[str]:
    """Move what is new above the workspace to where it would have gone without one."""
    notices, above = [], state["above"]
    for name, origin in above.items():
        folder = os.path.normpath(os.path.join(top, "root", name))
        for child in os.listdir(folder):
            path, target = os.path.join(folder, child), os.path.join(origin, child)
            inner = os.path.normpath(os.path.join(name, child))
            is_ours = inner in above or state["placed_above"].get(inner) == signature(path)
            if not (is_ours or path == workspace or _is_link_to(target, path)):
                notices += _move_out(path, target, run_folder)
    for child in {*os.listdir(top)} - {"root", STATE}:
        target = os.path.join(os.path.dirname(above["."]), child)
        notices += _move_out(os.path.join(top, child), target, run_folder)
    return notices


def _move_out(path: str, target: str, run_folder: str, may_replace: bool = False) -> list[str]:
    if os.path.isdir(path) and not os.path.islink(path):
        with contextlib.suppress(OSError):
            os.makedirs(target, exist_ok=True)
        pairs = [(os.path.join(path, n), os.path.join(target, n)) for n in os.listdir(path)]
        return [notice for pair in pairs for notice in _move_out(*pair, run_folder)]
    if may_replace or not os.path.lexists(target):
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            # Across disks this is a copy, which must not have the name until it is whole.
            shutil.move(path, partial := f"{target}.{os.urandom(4).hex()}.roving-partial")
            path = partial
            disk.rename(path, target)
            return []
    kept = free_name(run_folder, os.path.join(CONFLICTS, os.path.basename(path)))
    os.makedirs(os.path.join(run_folder, CONFLICTS), exist_ok=True)
    shutil.move(path, os.path.join(run_folder, kept))
    return [f"{target} exists or cannot be written, so this run's is {kept}."]


def _has_room(run_folder: str, name: str) -> bool:
    """Whether the file can go there without replacing one that was written to the run folder."""
    path = os.path.join(run_folder, name)
    if os.path.lexists(path):
        return False
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path == run_folder or (os.path.isdir(path) and not os.path.islink(path))


def free_name(folder: str, name: str) -> str:
    """Return `name`, with a number added if the folder has that already."""
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return next(each for each in names if not os.path.lexists(os.path.join(folder, each)))


def signature(path: str, follows: bool = False) -> list[int]:
    """Return what changes when a file is written or replaced, or [] if there is no file."""
    try:
        facts = os.stat(path, follow_symlinks=follows)
    except OSError:
        return []
    return list(changes.signature(facts).content)


def read_json(path: str) -> dict[str, Any]:
    """Return the object in a file, or {} if there is no file."""
    try:
        with open(path, encoding="utf-8") as file:
            return dict(json.load(file))
    except FileNotFoundError:
        return {}
