"""What a submission of drivers puts on the shared disk, and asks of `sbatch`.

Its runs share one snapshot: the copy of the code that they will run, whatever is edited while they
wait. It is in the run folder, or the sweep's. The jobs themselves work in the user's own folder.
"""

import contextlib
import json
import math
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from roving._bundle import credentials, freezing
from roving._config import Settings
from roving._cpus import cap_threads
from roving._errors import UsageError
from roving._interpreter import python_command
from roving._runner import frozen, job_runner, workspace
from roving._variables import BUNDLE
from roving.backends._base import DriverSpec
from roving.backends._slurm import scripts


class Batch:
    def __init__(self, settings: Settings, python: str, first: DriverSpec) -> None:
        self._settings, self._bundle = settings, first.bundle
        # The keeper stays outside an image, where Slurm's commands are.
        self._python = sys.executable if settings.image else os.path.expanduser(python)
        self._name, self._outputs = first.name, first.runner["folder"]
        if first.slot is not None:
            self._name = self._name.rpartition("-")[0]
            self._outputs = os.path.dirname(self._outputs)
        self._snapshot = os.path.join(self._outputs, f"code-{first.id}")
        self._manifest, self._code = first.runner["manifest"], os.getcwd()
        seen = [*scripts.around(self._manifest.get("origins", {})), self._outputs]
        self._in_image = scripts.in_image(settings._replace(worker_gpu=0), seen)

    def folder_of(self, spec: DriverSpec) -> str:
        return os.path.join(self._settings.options.job_folder, spec.job_name)

    def request(self, specs: Sequence[DriverSpec], at_once: int) -> tuple[list[str], str]:
        settings, library = self._settings, os.path.join(self._snapshot, "lib")
        tasks = f"--array=0-{len(specs) - 1}" + f"%{at_once}" * (at_once < len(specs))
        options = scripts.options_of_drivers(settings, self._name, settings.options.job_folder)
        command = python_command(self._python, [], job_runner.__name__, library)
        script = scripts.of_drivers(settings, list(map(self.folder_of, specs)), command, self._code)
        return [*[tasks] * (len(specs) > 1), *options], script

    def render(self, specs: Sequence[DriverSpec], at_once: int) -> str:
        options, script = self.request(specs, at_once)
        parts = [f"{shlex.join(['sbatch', *options])} <<'END'\n{script}END"]
        for spec in specs:
            orders = self._orders(spec)
            shown = {key: orders[key] for key in ("command", "variables", "folder")}
            shown["secrets"] = spec.hidden_secrets
            text = json.dumps(shown, indent=2, ensure_ascii=False)
            parts.append(f"{self.folder_of(spec)}/orders.json: {text}")
        return credentials.hidden("\n\n".join(parts))

    def lay_out(self, specs: Sequence[DriverSpec]) -> None:
        try:
            freezing.lay_out(self._bundle, self._manifest, self._snapshot)
            for spec in specs:
                os.makedirs(folder := self.folder_of(spec), 0o700)
                orders, enter = json.dumps(self._orders(spec)), self._to_enter(spec)
                for name, text in (
                    ("orders.json", orders),
                    ("note", spec.annotation),
                    ("enter", enter),
                ):
                    Path(folder, name).write_bytes(os.fsencode(text))
        except OSError as error:
            raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from None

    def clear_away(self, specs: Sequence[DriverSpec]) -> None:
        for folder in (self._snapshot, *map(self.folder_of, specs)):
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(self._outputs)

    def _orders(self, spec: DriverSpec) -> dict[str, Any]:
        requeue = max(self._settings.requeue, 0)
        capped = cap_threads(os.environ, math.ceil(spec.resources.cpu or 1))
        threads = {key: value for key, value in capped.items() if os.environ.get(key) != value}
        own = {BUNDLE: self._snapshot}
        if self._in_image:  # An image has a PATH of its own.
            own["APPTAINERENV_APPEND_PATH"] = os.path.join(self._snapshot, "bin")
        return {
            **spec.runner,
            "command": [*self._in_image, *spec.command],
            "variables": {**threads, **spec.variables, **own},
            "snapshot": self._snapshot if self._manifest else None,
            "requeue": 0,
            "start_again": requeue and scripts.to_requeue(requeue),
            "leaves_status": True,
            # An image may not see the node's temporary folder.
            "work": os.path.join(self._snapshot, f"work-{spec.id}") if self._in_image else None,
        }

    def _to_enter(self, spec: DriverSpec) -> str:
        variables, folder = {}, self._code
        search_path = [os.path.join(self._snapshot, "lib")]
        if self._manifest:
            variables[frozen.SNAPSHOT_VARIABLE] = self._snapshot
            search_path.insert(0, os.path.join(self._snapshot, frozen.HOOKS))
            if spec.runner["is_apart"]:
                folder = workspace.path_of(spec.runner["folder"], self._manifest["origins"])
                variables[frozen.WORKSPACE_VARIABLE] = folder
        return scripts.to_enter(self._settings, search_path, variables, folder, self._in_image)
