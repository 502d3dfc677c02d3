"""Collecting what a run has written in its `workspace`, once its command has ended.

The files of a sweep's run move to its run folder, and those of any other run to the user's folder.
No file that someone else wrote is replaced: the run's then goes to `conflicts/`. So does one whose
name the run folder already has, such as `run.json`.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from roving._runner import changes, disk
from roving._runner.copy_on_write import STATE
from roving._runner.frozen import is_source
from roving._runner.paths import (
    below,
    folders_above,
    free_name,
    is_plain_folder,
    json_of,
    partial_in,
)

FOLDER, CONFLICTS = ".work", "conflicts"
RECEIPTS = ".files.json"
"""A file in the run folder that says where each file of the workspace went, or "" if deleted."""
_WARNINGS = "logs/.warnings.json"
_MOST_WARNINGS = 5
_INSTALLED_FROM = "lib/python*/site-packages/*.dist-info/direct_url.json"
_POINTER = r"[^/]+\.pth|_[^/]+\.py"  # The second is a build backend's import hook.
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
    if state := json_of(os.path.join(top, STATE)):
        notices = _Collector(run_folder, state).collect()
        os.unlink(os.path.join(top, STATE))
    if os.path.isdir(os.path.join(top, "root")):  # With --out, the user may have such a folder.
        shutil.rmtree(top, ignore_errors=True)
    return notices


def snapshot_of(run_folder: str) -> str:
    """Return the snapshot of the workspace in this run folder, which names its run, or ""."""
    try:
        return str(json_of(os.path.join(run_folder, FOLDER, STATE), {}).get("snapshot", ""))
    except OSError:  # It is another user's.
        return ""


def take_warnings(run_folder: str) -> list[str]:
    """Return, once each, the findings of `collect` that may spoil the whole sweep."""
    warnings: list[str] = json_of(path := os.path.join(run_folder, _WARNINGS), [])
    if warnings:
        os.unlink(path)
    return warnings


class _Collector:
    """Empties one workspace. `state` is what `workspace.create` recorded of it."""

    def __init__(self, run_folder: str, state: dict[str, Any]) -> None:
        self._run_folder, self._state, self._origin = run_folder, state, state["origin"]
        self._top = os.path.join(run_folder, FOLDER)
        self._workspace = os.path.join(self._top, state["workspace"])
        self._notices: list[str] = []

    def collect(self) -> list[str]:
        root = os.path.join(self._top, "root")
        for prefix in self._state.get("environments", ()):
            for record in glob.glob(os.path.join(glob.escape(prefix), _INSTALLED_FROM)):
                for copy in {root, os.path.realpath(root)}:
                    self._repoint(Path(record), copy)
        renamed = self._copy_renamed_links()
        if self._state["is_apart"]:
            self._move_to_run_folder()
        else:
            self._move_to_users_folder(renamed)
        self._move_neighbours()
        shared = [
            f"{name} has changed in {self._origin} while a run went. The runs share it, since "
            "it is not copied for each, so have the command write in roving.run_dir()."
            for name, before in self._state["shared"].items()
            if signature(os.path.join(self._origin, name), follows=True) != before
        ][:_MOST_WARNINGS]
        if shared:
            disk.write_json(os.path.join(self._run_folder, _WARNINGS), shared)
        return self._notices + shared

    def _repoint(self, record: Path, copy: str) -> None:
        """Point an editable install in `copy`, which is about to go, at the user's own folder."""
        origin = os.path.join(self._state["above"]["."], "")
        # Another run may be installing it just now, and will then do this itself.
        with contextlib.suppress(OSError, ValueError, KeyError):
            source = json.loads(record.read_bytes())
            name = below(copy, os.path.normpath(unquote(source["url"]).replace("file://", "", 1)))
            if name is None or not source["dir_info"]["editable"]:
                return
            for line in record.with_name("RECORD").read_text("utf-8").splitlines():
                if re.fullmatch(_POINTER, file := line.partition(",")[0]):
                    text = (path := record.parents[1] / file).read_bytes()
                    text = text.replace(os.fsencode(f"{copy}/"), os.fsencode(origin))
                    disk.write_whole(str(path), text)
            disk.write_json(str(record), {**source, "url": Path(origin, name).as_uri()})

    def _paths(self, name: str) -> tuple[str, str]:
        """Return a name's path in the workspace, and in the user's folder."""
        return os.path.join(self._workspace, name), os.path.join(self._origin, name)

    def _is_deleted(self, name: str) -> bool:
        return not os.path.lexists(os.path.join(self._workspace, name))

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Return the workspace's entries. Only a sweep's run leaves out its caches."""
        wants = changes.is_wanted if self._state["is_apart"] else _is_not_bytecode
        return changes.walk(self._workspace, wants=wants)

    def _changes(self) -> Iterator[tuple[str, bool]]:
        """Yield each new or changed file and each new empty folder, and whether it is a folder."""
        for name, facts in self._walk():
            path, original = self._paths(name)
            if stat.S_ISDIR(facts.st_mode):
                if not (os.path.isdir(original) or os.listdir(path)):
                    yield name, True
            elif name != STATE and not _is_link(path, original):
                unchanged = self._state["placed"].get(name), signature(original)  # Or a hard link.
                if signature(path) not in unchanged:
                    yield name, False

    def _copy_renamed_links(self) -> set[str]:
        """Replace renamed links to files by copies, and return the old names of those that remain.

        After `mv last.pt previous.pt`, the link would lead to whatever next has the old name.
        """
        links, remaining = set(self._state["links"]), set()
        for name, facts in list(self._walk()) if links else ():
            path = os.path.join(self._workspace, name)
            old = stat.S_ISLNK(facts.st_mode) and below(self._origin, os.readlink(path))
            if not old or old == name or links.isdisjoint([*folders_above(old), old]):
                continue
            old_path, original = self._paths(old)
            if os.path.isfile(original) and not _is_link(old_path, original):
                with disk.replacing(path) as partial:
                    shutil.copy2(original, partial)
            else:
                remaining.add(old)
        return remaining

    def _move_to_users_folder(self, renamed: set[str]) -> None:
        originals = self._state["originals"]
        if gone := list(filter(self._is_deleted, originals)):
            more = f" and {len(gone) - 1} more" if gone[1:] else ""
            self._notices.append(
                f"This run deleted {gone[0]}{more} from its copy. Your folder keeps them."
            )
        # What replaces a file in a linked folder is the job's work, unless it renamed the folder.
        linked = set(self._state["links"]) - renamed
        for name, _ in list(self._changes()):
            path, target = self._paths(name)
            self._make_relative(path)
            before = originals.get(name, [])
            is_unchanged = bool(before) and signature(target)[: len(before)] == before
            self._move_out(path, target, is_unchanged or not linked.isdisjoint(folders_above(name)))
        for path in filter(is_source, self._state["edited"]):
            with contextlib.suppress(OSError):
                os.utime(path)  # Or `make` would take this run's build for that of the edit.

    def _move_to_run_folder(self) -> None:
        folder, moves = self._run_folder, []
        earlier = json_of(receipts_path := os.path.join(folder, RECEIPTS), {})
        receipts = dict.fromkeys(filter(self._is_deleted, self._state["data"]), "")
        receipts.update(
            (k, v) for k, v in earlier.items() if v and os.path.lexists(f"{folder}/{v}")
        )
        for name, is_folder in self._changes():
            if is_folder:
                if not _ROVINGS_OWN.fullmatch(name):
                    with contextlib.suppress(OSError):
                        os.makedirs(os.path.join(folder, name), exist_ok=True)
                continue
            kept = name
            if _ROVINGS_OWN.fullmatch(name) or not _has_room(folder, name):
                kept = free_name(folder, os.path.join(CONFLICTS, name))
                self._notices.append(f"The run folder has its own {name}, so this one is {kept}.")
            receipts[name] = kept
            moves.append((os.path.join(self._workspace, name), os.path.join(folder, kept)))
        if receipts or earlier:
            disk.write_json(receipts_path, receipts)
        for path, target in moves:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            self._make_relative(path)
            disk.rename(path, target)

    def _make_relative(self, path: str) -> None:
        """Make a link such as `latest.pt` relative, if its target's path is in the workspace."""
        for spelling in (self._workspace, os.path.realpath(self._workspace)):
            if os.path.islink(path) and (name := below(spelling, os.readlink(path))) is not None:
                os.unlink(path)
                os.symlink(os.path.relpath(self._paths(name)[0], os.path.dirname(path)), path)

    def _move_neighbours(self) -> None:
        """Move what is new above the workspace to where it would have gone without one."""
        above, placed = self._state["above"], self._state["placed_above"]
        for name, origin in above.items():
            folder = os.path.normpath(os.path.join(self._top, "root", name))
            for child in os.listdir(folder):
                path, target = os.path.join(folder, child), os.path.join(origin, child)
                inner = os.path.normpath(os.path.join(name, child))
                is_ours = inner in above or placed.get(inner) == signature(path)
                if not (is_ours or path == self._workspace or _is_link(path, target)):
                    self._move_out(path, target)
        for child in {*os.listdir(self._top)} - {"root", STATE}:
            target = os.path.join(os.path.dirname(above["."]), child)
            self._move_out(os.path.join(self._top, child), target)

    def _move_out(self, path: str, target: str, may_replace: bool = False) -> None:
        if is_plain_folder(path):
            with contextlib.suppress(OSError):
                os.makedirs(target, exist_ok=True)
            for child in os.listdir(path):
                self._move_out(os.path.join(path, child), os.path.join(target, child))
            return
        kept = os.path.join(CONFLICTS, os.path.basename(path))
        if may_replace or not os.path.lexists(target):
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                # Across disks this is a copy, which must not have the name until it is whole.
                path = shutil.move(path, partial_in(os.path.dirname(target)))
                disk.rename(path, target)
                return
        kept = free_name(self._run_folder, kept)
        os.makedirs(os.path.join(self._run_folder, CONFLICTS), exist_ok=True)
        shutil.move(path, os.path.join(self._run_folder, kept))
        self._notices.append(f"{target} exists or cannot be written, so this run's is {kept}.")


def _is_not_bytecode(path: str, facts: os.stat_result) -> bool:
    is_ordinary = stat.S_IFMT(facts.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK)
    return is_ordinary and os.path.basename(path) != "__pycache__"


def _is_link(path: str, target: str) -> bool:
    return os.path.islink(path) and os.readlink(path) == target


def _has_room(run_folder: str, name: str) -> bool:
    """Whether the file can go there without replacing one that was written to the run folder."""
    folders = (os.path.join(run_folder, each) for each in folders_above(name))
    is_open = all(is_plain_folder(path) for path in folders if os.path.lexists(path))
    return is_open and not os.path.lexists(os.path.join(run_folder, name))


def signature(path: str, follows: bool = False) -> list[int]:
    """Return what changes when a file is written or replaced, or [] if there is no file."""
    try:
        facts = os.stat(path, follow_symlinks=follows)
    except OSError:
        return []
    return list(changes.signature(facts).content)
