"""Whether one path would be shipped, for the files that change while jobs are running."""

import os
from collections.abc import Iterable
from typing import cast

from roving._bundle import credentials
from roving._bundle.snapshot import Rules
from roving._runner.paths import is_within, size_and_time


class _Entry:
    """What `os.scandir` would give for one path."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not os.path.islink(self.path))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not os.path.islink(self.path))


class Chooser:
    """Judges single paths as a `Snapshot` would, without going through the whole folder."""

    def __init__(self, root: str, include: Iterable[str], volumes: Iterable[str]) -> None:
        self._root, self._volumes = root, {os.path.realpath(folder) for folder in volumes}
        self._included = {os.path.normpath(os.path.join(root, given)) for given in include}
        self._rules: dict[str, tuple[list[list[int]], Rules, Rules]] = {}
        self._outermost = Rules.of_project(root)

    def reason_to_skip(self, name: str) -> str | None:
        """Return why a path is left out, by itself or with a folder above it, or None."""
        rules, folder, reason, forced = self._outermost, self._root, None, False
        for part in name.split("/"):
            rules = rules if forced else self._within(folder, rules)
            path = os.path.join(folder, part)
            if path in self._included:
                reason, forced = None, True
                parts = os.path.relpath(path, self._root).split("/")
                rules = Rules(allows_credentials=any(credentials.by_name(p, True) for p in parts))
            elif reason is None and os.path.islink(folder) and folder not in self._included:
                reason = "behind a link"
            elif reason is None:
                reason = self._own_reason(path, rules)
            folder = path
        return reason

    def _own_reason(self, path: str, rules: Rules) -> str | None:
        entry = cast("os.DirEntry[str]", _Entry(path))
        reason = "a volume" if path in self._volumes else rules.reason_to_skip(entry)
        if reason is not None:
            return reason
        if os.path.islink(path):
            return None if is_within(self._root, os.path.realpath(path)) else "a link out"
        if not os.path.isfile(path):
            return None if os.path.isdir(path) else ""
        text = credentials.text_with_logins(path)
        return credentials.REASON if text and credentials.removed(text) != text else None

    def _within(self, folder: str, outer: Rules) -> Rules:
        """Return `outer.within(folder)`, and read the ignore files only if they have changed."""
        stamps = [size_and_time(os.path.join(folder, n)) for n in (".gitignore", ".rovingignore")]
        if self._rules.get(folder, ())[:2] != (stamps, outer):
            self._rules[folder] = stamps, outer, outer.within(folder)
        return self._rules[folder][2]
