"""Which files of the working folder are shipped."""

import os
import time
from collections import Counter
from collections.abc import Iterable

from roving._errors import UsageError
from roving._shipping.ignore import Rules
from roving._wording import counted

MOST_FILES = 50_000
_NAMED = 8
_CLOCK_TICK = 0.01


class Snapshot:
    """Paths are relative to `root`, each folder before what it holds."""

    def __init__(
        self, root: str, include: Iterable[str], megabytes: int, volumes: Iterable[str] = ()
    ) -> None:
        self.root = os.path.realpath(root)
        self.paths: dict[str, None] = {}
        self.links: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self._megabytes = megabytes
        self._taken = time.time()
        self._volumes = {os.path.realpath(folder) for folder in volumes}
        self._sizes: Counter[str] = Counter()
        self._files = 0
        try:
            self._walk(self.root, Rules.of_project(self.root))
            for path in include:
                self._include(path)
        except OSError as error:
            raise UsageError(
                f"Cannot ship {error.filename}: {error.strerror}. Name it in .rovingignore."
            ) from None
        if self._sizes.total() > megabytes << 20:
            raise self._refusal()

    def __str__(self) -> str:
        files = counted(self._files, "file")
        text = f"Shipping {files}, {_size(self._sizes.total())}, from {self.root}."
        if skipped := [f"{path} ({why})" for path, why in sorted(self.skipped.items(), key=_depth)]:
            more = f", and {len(skipped) - _NAMED:,} more" if len(skipped) > _NAMED else ""
            text += f" Left out: {', '.join(skipped[:_NAMED])}{more}."
        return text

    def is_current(self) -> bool:
        """A folder's time changes when a file in it is added or removed."""
        try:
            changed = (
                os.stat(os.path.join(self.root, name)).st_ctime for name in ["", *self.paths]
            )
            return os.path.realpath(".") == self.root and max(changed) < self._taken - _CLOCK_TICK
        except OSError:
            return False

    def _walk(self, folder: str, rules: Rules, forced: bool = False) -> None:
        rules = rules if forced else rules.within(folder)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            name = os.path.relpath(entry.path, self.root)
            reason = "a volume" if entry.path in self._volumes else rules.reason_to_skip(entry)
            if reason is None and entry.is_symlink():
                reason = self._link(name, entry.path)
            elif reason is None and entry.is_dir():
                self.paths[name] = None
                self._walk(entry.path, rules, forced)
            elif reason is None and entry.is_file():
                self._add_file(name, entry.stat().st_size)
            if reason:
                self.skipped[name] = reason

    def _link(self, name: str, path: str) -> str | None:
        target = os.path.realpath(path)
        if not f"{target}/".startswith(f"{self.root}/"):
            return "a link out of the folder"
        self.links[name] = os.path.relpath(target, os.path.dirname(path))
        return None

    def _add_file(self, name: str, size: int) -> None:
        if name in self.paths:
            return
        self.paths[name] = None
        self._sizes[name.partition("/")[0] + "/" * ("/" in name)] += size
        self._files += 1
        if self._files > MOST_FILES:
            raise self._refusal()

    def _include(self, given: str) -> None:
        name = os.path.normpath(os.path.relpath(os.path.join(self.root, given), self.root))
        path = os.path.join(self.root, name)
        if name.split("/")[0] == "..":
            raise UsageError(
                f"Cannot include {given}: it is outside {self.root}. Link to it there."
            )
        if not os.path.exists(path):
            raise UsageError(f"Cannot include {given}: there is no such file in {self.root}.")
        self.skipped.pop(name, None)
        if name in self.links:
            return self._include(os.path.realpath(path))
        if not os.path.isdir(path):
            return self._add_file(name, os.path.getsize(path))
        self.paths[name] = None
        return self._walk(path, Rules(), forced=True)

    def _refusal(self) -> UsageError:
        largest = "".join(f"\n  {_size(size):>9}  {n}" for n, size in self._sizes.most_common(5))
        excess = (
            f"more than {MOST_FILES:,} files"
            if self._files > MOST_FILES
            else f"{_size(self._sizes.total())}, and `ship_limit` is {self._megabytes:,} MB"
        )
        return UsageError(
            f"{self.root} is too large to ship: it has {excess}. The largest parts:{largest}\n"
            "Name them in .rovingignore, and put data on a volume with `roving cp`."
        )


def _depth(item: tuple[str, str]) -> tuple[int, str]:
    return item[0].count("/"), item[0]


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MB" if count >= 2**20 else f"{count / 2**10:,.0f} KB"
