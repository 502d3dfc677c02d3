"""The in-job program that Ray starts as a driver's job. It ends by becoming the job runner."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from typing import Any

from roving._runner import host_helper
from roving.backends._ray.task_setup import JOB_FOLDER, RECEIVER

BACKUP_FILE = "backup.py"
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""The variable from which `ray.init` takes its job's runtime environment."""

# In a process of its own, since the job runner must not be connected to Ray.
_TAKE_SECRETS = """
import json, os, sys, ray
answer = open(os.dup(1), "w"); os.dup2(2, 1)
ray.init(log_to_driver=False); holder = ray.get_actor(sys.argv[1], "roving")
json.dump(ray.get(holder.take.remote()), answer); answer.close(); ray.kill(holder)
"""


def main(place: list[Any], job: str, secrets_actor: str, first_line: str) -> None:
    """Start `job` in the job folder that `place` describes."""
    folder = os.path.join(os.path.expanduser(place[0]), "jobs", job)
    if os.path.exists(BACKUP_FILE):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.Popen([sys.executable, BACKUP_FILE, folder], **quiet)  # type: ignore[call-overload]
    if secrets_actor:
        taken = subprocess.check_output([sys.executable, "-c", _TAKE_SECRETS, secrets_actor])
        os.environ.update(json.loads(taken))
    _give_tasks_the_project(folder)
    print(end=first_line, flush=True)
    host_helper.main(place, "become", [job])


def _give_tasks_the_project(folder: str) -> None:
    """Have the tasks of a program that calls `ray.init` start with `task_setup`.

    The job's package has that as its `sitecustomize`. It ceases to be the working folder, so the
    program may name its own, and Ray puts the driver's folders on the tasks' path, as on a laptop.
    """
    config = json.loads(os.environ[JOB_CONFIG])
    given = config["runtime_env"]
    given["py_modules"] = [given.pop("working_dir"), *given.get("py_modules", ())]
    given["env_vars"] = {**given.get("env_vars", {}), JOB_FOLDER: folder}
    os.environ[JOB_CONFIG] = json.dumps(config)
    os.environ.setdefault("RAY_OVERRIDE_JOB_RUNTIME_ENV", "1")


def leave_out_the_project() -> None:
    """Undo that for the actors that this process will start, which bring their own code."""
    config = json.loads(os.environ.get(JOB_CONFIG, "{}"))
    given = config.get("runtime_env", {})
    if given.get("env_vars", {}).pop(JOB_FOLDER, None):
        given["env_vars"].pop(RECEIVER, None)
        given["working_dir"], *others = given.pop("py_modules")
        if others:  # Ray fails on an empty list.
            given["py_modules"] = others
        os.environ[JOB_CONFIG] = json.dumps(config)
