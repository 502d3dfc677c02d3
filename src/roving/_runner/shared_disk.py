"""Starting a command whose code is frozen on a shared disk.

The command runs in the user's folder or in a `workspace`. A sweep's run always has a workspace. Any
other has one only if an edit could otherwise reach it, through a program that is not Python. An
overlay mount or a system call filter would need no copies, but either would stop `sudo` and a
setuid Apptainer, and macOS has neither.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from roving._runner import collecting, disk, frozen, workspace
from roving._runner.common import RunnerSpec
from roving._runner.other_programs import OtherPrograms


class SharedDiskStart:
    """One start of a command. `say` adds a line to its log."""

    def __init__(self, spec: RunnerSpec, say: Callable[[str], object]) -> None:
        self._spec, self._run_folder, self._say = spec, spec["folder"], say
        self._links: workspace.LinkWatch | None = None
        self.folder: str | None = None
        """The command's workspace, once it is prepared, if it has one."""

    @contextlib.contextmanager
    def prepared(self, variables: dict[str, str]) -> Iterator[list[str]]:
        """Add to the command's `variables`, make any workspace, and yield the command to run."""
        spec = self._spec
        self._collect()  # The last start's job runner may have been killed.
        code = frozen.FrozenCode(spec["snapshot"] or "")
        edits = os.path.join(
            self._run_folder, "logs", f".edits-{spec['record']['submission']}.json"
        )
        list_edits(code, edits)
        is_apart, commands = spec["is_apart"], spec["users_commands"]
        edited, others = code.edited_by_user(edits), OtherPrograms(code, commands)
        candidates = () if is_apart else edited - frozen.scripts_named(code, commands)
        if exposed := sorted(filter(others.may_read, candidates)):
            self._say(
                f"{os.path.relpath(exposed[0])} was edited while this run waited. So the run works "
                "in a copy of your folder, and its new files reach yours when it ends."
            )
        if is_apart or exposed:
            self.folder = code.workspace = workspace.path_of(self._run_folder, code.origins)
            linked = workspace.create(self._run_folder, code, others, edited, is_apart)
            variables["PWD"] = code.workspace
            variables.setdefault(*_uv_variable(code))
            if is_apart:
                self._links = workspace.LinkWatch(code, linked)
        variables[frozen.SNAPSHOT_VARIABLE] = code.folder
        variables[frozen.WORKSPACE_VARIABLE] = code.workspace
        variables[frozen.EDITS_VARIABLE] = edits
        variables.update(frozen.hooks_for(variables, spec["command"]))
        with frozen.frozen_scripts(code, spec["command"], self.folder or os.getcwd()) as command:
            yield command

    def finish(self, owns_folder: bool) -> str:
        """Put the command's files in their place. If they are not, say why and return that."""
        problem = self._links.find_problem() if self._links else ""
        try:
            if owns_folder:
                self._collect()
        except OSError as error:
            problem = f"Some of this run's files are still in {self.folder}: {error}."
        if problem:
            self._say(problem)
        return problem

    def _collect(self) -> None:
        for text in collecting.collect(self._run_folder):
            self._say(text)


def _uv_variable(code: frozen.FrozenCode) -> tuple[str, str]:
    """Return the variable that keeps uv from installing a workspace in the user's environment.

    It would take the workspace for a project that has moved, and the editable install would lead
    nowhere once the run has ended. One path cannot name several projects, so those go unsynced.
    """
    if any(name.endswith("/pyproject.toml") for name in code.code("code")):
        return "UV_NO_SYNC", "1"
    return "UV_PROJECT", code.root


def list_edits(code: frozen.FrozenCode, path: str) -> None:
    """Write the list of edited files at `path`, unless an earlier start has.

    Only the first start looks, since by a later one the command may have written those files.
    """
    if not os.path.exists(path):
        disk.write_json(path, code.edits())
