"""What a keeper does around its command, when the job has frozen code on a shared disk."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable

from roving._runner import disk
from roving._runner.common import RunnerSpec


class Start:
    """One start of a command: in the user's folder, or in a workspace.

    A sweep's run always has a workspace. Any other has one only if an edit could otherwise reach
    it, through a program that is not Python.
    """

    def __init__(
        self, spec: RunnerSpec, variables: dict[str, str], say: Callable[[str], object]
    ) -> None:
        self._spec, self._run_folder, self._say = spec, spec["folder"], say
        self._stack = contextlib.ExitStack()
        self._collect: Callable[[], list[str]] = list
        self._find_problem: Callable[[], str] = str
        self.command: list[str] = spec["command"]
        self.variables = variables
        self.folder: str | None = None

    def prepare(self) -> None:
        """Settle the command, its variables and its working folder."""
        if not (snapshot := self._spec.get("snapshot")):
            return
        # Other jobs are not sent these.
        from roving._runner import collecting, frozen, workspace
        from roving._runner.other_programs import OtherPrograms

        self._collect = lambda: collecting.collect(self._run_folder)
        for text in self._collect():  # The last start's keeper may have been killed.
            self._say(text)
        code = frozen.FrozenCode(snapshot)
        name = f".edits-{self._spec['record']['submission']}.json"
        edits = list_edits(os.path.join(self._run_folder, "logs", name), code.edits)
        is_apart, commands = self._spec["is_apart"], self._spec["users_commands"]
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
            self.variables["PWD"] = code.workspace
            if is_apart:
                self._find_problem = workspace.LinkWatch(code, linked).find_problem
        self.variables[frozen.SNAPSHOT_VARIABLE] = code.folder
        self.variables[frozen.WORKSPACE_VARIABLE] = code.workspace
        self.variables[frozen.EDITS_VARIABLE] = edits
        self.variables.update(frozen.hooks_for(self.variables, self.command))
        scripts = frozen.frozen_scripts(code, self.command, self.folder or os.getcwd())
        self.command = self._stack.enter_context(scripts)

    def finish(self, owns_folder: bool) -> str:
        """Put the command's files in their place. If they are not, say why and return that."""
        self._stack.close()
        problem = self._find_problem()
        try:
            for text in self._collect() if owns_folder else ():
                self._say(text)
        except OSError as error:
            problem = f"Some of this run's files are still in {self.folder}: {error}."
        if problem:
            self._say(problem)
        return problem


def list_edits(path: str, find: Callable[[], object]) -> str:
    """Write the list of edits at `path`, unless an earlier start has, and return that path.

    Only the first start looks, since by a later one the command may have written those files.
    """
    if not os.path.exists(path):
        disk.write_whole(path, json.dumps(find()).encode())
    return path
