"""The job runner: the first process of a driver's job.

It runs the user's command as a `RunnerSpec` says, logs its output, enforces its time limit, and
records how it ended. SIGTERM asks it to stop, and SIGUSR1 says that the job's time is nearly up.
Either way the command is warned, by SIGTERM or the spec's `signal`, and is killed a while later.

A driver's job cannot fetch its code from a laptop that may be closed. So the engine holds its code
bundle, which also lets an evicted job start again.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

from roving import _variables
from roving._runner import disk, exec_helper
from roving._runner.changes import Stash
from roving._runner.common import (
    IN_USE_VARIABLE,
    RunnerSpec,
    enter_bundle,
    exit_status,
    for_exec,
    put_first,
)
from roving._runner.paths import discard, text_of
from roving._runner.predecessors import why_not_to_start
from roving._runner.processes import ProcessTree, Tee, Watchdog, clear_messages, reap_orphans
from roving._runner.run_record import AFTER_STOP, TAKEN, RunRecord

GRACE_SECONDS = 45.0
"""How long a command has to save its work, once it is asked to stop."""
SECONDS_TO_STOP = int(GRACE_SECONDS) + 15
"""How long an engine must give the job runner to stop, before it kills the job."""
TIMED_OUT = 124
TOO_SLOW = "It did not end in time and was killed, so it may not have saved its work."
REASON = "reason"
"""The file in the work folder in which the command may say why it failed."""
GRACE = "grace"
"""The file that tells the command how long it has to save, if that is not `GRACE_SECONDS`."""
EARLIER_RUN = "run.tar"
"""The name, in a code bundle, of an archive of the run folder that the job continues."""
_RESTART_ME = 75  # EX_TEMPFAIL
_MIRROR_SECONDS = 30.0
_SECONDS_FOR_LAST_MIRROR = 600.0
_FOLDER_SECONDS = 0.5
_SECONDS_TO_ANSWER = 5.0
_TICK = 0.02


class JobRunner:
    """Runs one job's command, once or with restarts, and then ends the job."""

    def __init__(self, spec: RunnerSpec, work: str) -> None:
        self._spec, self._work = spec, work
        self._signalled = self._time_is_up = self._had_to_kill = False
        self._record: RunRecord | None = None
        self._stash: Stash | None = None
        self._gatherer: subprocess.Popen[bytes] | None = None
        self._mirroring: subprocess.Popen[bytes] | None = None
        self._environment = {
            **os.environ,
            **spec.get("variables", {}),
            _variables.WORK_DIR: work,
            _variables.RUN_DIR: spec["folder"],
        }
        put_first(
            self._environment, spec["search_paths"], self._environment.get(_variables.BUNDLE, "")
        )

    def run(self) -> int:
        """Run the command, tell the engine what to do next, and return the job's exit status."""
        status = self._run_command()
        # An engine that restarts lost jobs must restart an interrupted one, and no other.
        stop_restarts = self._spec.get("no_more_restarts")
        if stop_restarts and self._signalled:
            return status or _RESTART_ME
        if stop_restarts and status:
            if self._record and self._record.has_successor():  # The job is that one's to end.
                return status
            subprocess.run([sys.executable, *stop_restarts])
        why = "signal" if self._signalled else "time" if self._time_is_up else ""
        start_again = self._spec.get("start_again")
        if why and start_again and subprocess.run([*start_again, why]).returncode == 0:
            return status
        if self._spec["afterwards"]:
            if IN_USE_VARIABLE in os.environ:  # Or this very job would hold it up.
                os.close(int(os.environ[IN_USE_VARIABLE]))
            subprocess.run(self._spec["afterwards"], env=self._environment)
        return status

    def _run_command(self) -> int:
        if problem := why_not_to_start(self._spec):
            return _refuse(problem)
        if problem := problem_with(self._spec["command"][0], self._environment.get("PATH")):
            return _refuse(problem)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        # The terminal sends Ctrl-C to the command itself.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        for start in range(1 + self._spec["requeue"]):
            try:
                if not start:
                    self._prepare_files()
                record = self._record = RunRecord(self._spec, is_requeued=start > 0)
            except OSError as error:
                return _refuse(
                    f"Cannot write the run folder {self._spec['folder']} as user {os.getuid()}: "
                    f"{error.strerror}. Choose another with --out, or let that user write there."
                )
            status = self._attempt(record)
            if record.is_taken():  # Nothing in the folder is this run's to mirror or resume.
                self._time_is_up = False
                print(TAKEN.format(self._spec["folder"]), file=sys.stderr)
                return 1
            if self._signalled or not self._time_is_up:
                break
        self._mirror(last=True)
        if backup := self._spec.get("backup"):
            program = os.path.join(os.path.dirname(self._work), backup)
            if subprocess.run([sys.executable, program]).returncode:
                print("The run's files are on this node alone. Fetch them soon.", file=sys.stderr)
        return status

    def _prepare_files(self) -> None:
        """In a job that works in a copy, put back what an earlier run or start has left."""
        folder, earlier = self._spec["folder"], self._path(EARLIER_RUN)
        if os.path.exists(earlier) and not os.path.exists(folder):
            with open(earlier, "rb") as archive:
                exec_helper.unpack(archive, f"{folder}.partial", exactly=True)
            os.rename(f"{folder}.partial", folder)
        # With no code shipped, a job may start in a folder that is not its own to watch.
        is_own = os.getcwd() not in ("/", "/tmp", os.path.realpath(os.path.expanduser("~")))
        if is_own and (place := self._spec.get("stash")):
            self._stash = Stash(os.getcwd(), os.path.expanduser(place), skipped=[folder])
        if gatherer := self._spec.get("gatherer"):
            program = os.path.join(os.path.dirname(self._work), gatherer)
            self._gatherer = subprocess.Popen(
                [sys.executable, "-I", program, folder],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            self._environment.update(_next_answer(self._gatherer) or {})

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM:
            self._signalled = True
        else:
            self._time_is_up = True

    def _attempt(self, record: RunRecord) -> int:
        """Start the command once, record how it ended, and return its exit status."""
        self._time_is_up = self._had_to_kill = False
        clear_messages(self._work)
        discard(self._path(REASON))
        variables = {**self._environment, _variables.START: str(record.start)}
        with Tee(record.log) as tee:
            frozen = None
            if self._spec.get("snapshot"):
                # Other jobs are not sent this module.
                from roving._runner.shared_disk import SharedDiskStart

                frozen = SharedDiskStart(self._spec, tee.say)
            with contextlib.ExitStack() as stack:
                try:
                    if "grace" in self._spec:
                        disk.write_whole(self._path(GRACE), str(self._spec["grace"]).encode())
                    command = self._spec["command"]
                    if frozen:
                        command = stack.enter_context(frozen.prepared(variables))
                    child = _start(command, frozen.folder if frozen else None, variables, tee)
                except OSError as error:
                    tee.say(f"Cannot run {self._spec['command'][0]!r}: {error.strerror}.")
                    code, timed_out = 2, False
                else:
                    if self._stash:
                        stack.enter_context(self._stash.updating())
                    code, timed_out = self._watch(child, tee, record)
            reason = self._explain(code, timed_out)
            if reason and code not in (-signal.SIGINT, -signal.SIGPIPE):
                tee.say(reason)
            is_last = not record.has_successor()
            problem = frozen.finish(is_last and not record.is_taken()) if frozen else ""
            missing = self._gather(tee)
            if is_last and (problem := problem or self._stash_changes(tee) or missing) and not code:
                code, reason = 1, problem
        if (own := text_of(self._path(REASON))) and (self._signalled or not reason):
            reason = own
        status = TIMED_OUT if timed_out else exit_status(code)
        stopped = self._has_obeyed(code) if self._signalled else code == -signal.SIGINT
        record.end("stopped" if stopped else "failed" if status else "finished", status, reason)
        self._time_is_up = timed_out
        return status

    def _has_obeyed(self, code: int) -> bool:
        """Whether a command that was asked to stop has done so, and not failed on its way."""
        status = exit_status(code)
        was_too_slow = self._had_to_kill and status == 128 + signal.SIGKILL
        return was_too_slow or is_clean_stop(status, self._spec.get("signal") or "")

    def _explain(self, code: int, timed_out: bool) -> str:
        """Say how the command ended, if its exit status alone would not."""
        if timed_out:
            span = f" of {self._spec['time']:g} s" if self._spec["time"] else ""
            return f"The time limit{span} was reached."
        killed = self._spec["signals"].get(str(-code), "was killed") if code < 0 else ""
        if not self._signalled:
            return killed and f"The command {killed}."
        if not self._has_obeyed(code):
            return f"The command {killed or f'exited with status {code}'} {AFTER_STOP}."
        return TOO_SLOW if self._had_to_kill else ""

    def _watch(
        self, child: subprocess.Popen[bytes], tee: Tee, record: RunRecord
    ) -> tuple[int, bool]:
        """Relay the command's output until it ends. Return its code, and whether it timed out."""
        limit = self._spec["time"] or float("inf")
        kill_at = time.monotonic() + limit - self._spec.get("seconds_used", 0)
        grace = self._spec.get("grace", GRACE_SECONDS)
        warn_at = kill_at - min(grace, limit / (2 if "grace" in self._spec else 4))
        mirror_at = time.monotonic() + _MIRROR_SECONDS
        poll_at = time.monotonic() + _FOLDER_SECONDS
        asked = timed_out = False
        tree = ProcessTree(child, self._work)
        while child.poll() is None or (tree.living() if asked else self._shares_sigterm(child)):
            tee.relay(5 * _TICK if asked else _TICK)
            now = time.monotonic()
            if not asked and (self._signalled or self._time_is_up or now >= warn_at):
                asked, timed_out = True, not self._signalled
                kill_at = min(kill_at, now + grace)
                if self._signalled:  # Slurm signals every process, which ends a shell at once.
                    tree.adopt(
                        {_variables.WORK_DIR: self._work, _variables.START: str(record.start)}
                    )
                tree.ask_to_stop(self._warning())
            tree.end_unwarned()
            if now >= poll_at:
                poll_at = now + _FOLDER_SECONDS
                record.heartbeat()
                if record.is_taken():  # With no grace, or it would save over the other's work.
                    asked, kill_at, mirror_at = True, now, float("inf")
            if now >= kill_at:
                self._had_to_kill = True
                tree.send_signal(signal.SIGKILL)
            if now >= mirror_at:
                mirror_at = now + _MIRROR_SECONDS
                self._mirror(last=False)
            reap_orphans([*filter(None, (child, self._mirroring))])
        return child.returncode, timed_out

    def _shares_sigterm(self, child: subprocess.Popen[bytes]) -> bool:
        """Whether the command was ended by a SIGTERM that an engine sent to this process too."""
        if child.returncode != -signal.SIGTERM:
            return False
        time.sleep(5 * _TICK)  # This process may be the last to be sent it.
        return self._signalled

    def _warning(self) -> str:
        """Return the name of the signal that warns the command."""
        name, is_cancelled = self._spec.get("signal") or "TERM", self._spec.get("is_cancelled")
        # A script that requeues its job on that signal would undo the cancellation.
        if name != "TERM" and self._signalled and is_cancelled and _succeeds(is_cancelled):
            return "TERM"
        return name

    def _mirror(self, last: bool) -> None:
        """Start a pass of the mirror unless one is running. The `last` pass is waited for."""
        if not self._spec["mirror"]:
            return
        if self._mirroring and last:
            _finish(self._mirroring)
        if not self._mirroring or self._mirroring.poll() is not None:
            self._mirroring = subprocess.Popen(self._spec["mirror"], env=self._environment)
        if last:
            _finish(self._mirroring)

    def _gather(self, tee: Tee) -> str:
        """Wait for the files of other machines. If some cannot come, say why and return that."""
        if not self._gatherer:
            return ""
        assert self._gatherer.stdin
        with contextlib.suppress(BrokenPipeError):
            self._gatherer.stdin.write(b"\n")
        ended = "The program that brings files from other nodes has ended, so some may be missing."
        warnings, problem = _next_answer(self._gatherer) or ([], ended)
        for line in filter(None, [*warnings, problem]):
            tee.say(line)
        return str(problem)

    def _stash_changes(self, tee: Tee) -> str:
        """Update the stash for the last time. If that fails, say why and return that."""
        try:
            if self._stash:
                self._stash.update()
        except OSError as error:
            name = os.path.basename(error.filename or "its files")
            tee.say(problem := f"Cannot keep {name} for fetching: {error.strerror}.")
            return problem
        return ""

    def _path(self, message: str) -> str:
        return os.path.join(self._work, message)


def _start(
    command: list[str], folder: str | None, variables: dict[str, str], tee: Tee
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [for_exec(word) for word in command],
        cwd=folder,
        stdout=tee.inputs[0],
        stderr=tee.inputs[1],
        env={key: for_exec(value) for key, value in variables.items()},
        preexec_fn=_die_with_parent(),
    )


def _next_answer(gatherer: subprocess.Popen[bytes]) -> Any:
    assert gatherer.stdout
    return json.loads(gatherer.stdout.readline() or "null")


def _finish(mirroring: subprocess.Popen[bytes]) -> None:
    try:
        mirroring.wait(_SECONDS_FOR_LAST_MIRROR)
    except subprocess.TimeoutExpired:
        mirroring.kill()
        mirroring.wait()
        print("The mirror's store did not answer, so it is not up to date.", file=sys.stderr)


def _succeeds(command: list[str]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return not subprocess.run(command, timeout=_SECONDS_TO_ANSWER).returncode
    return False


def is_clean_stop(status: int, warning: str) -> bool:
    """Whether an exit status is 0, or that of a signal that asks to stop, such as `warning`."""
    asking = {"INT", "TERM", warning or "TERM"}
    return status in (0, *(128 + signal.Signals[f"SIG{name}"] for name in asking))


def problem_with(program: str, search_path: str | None) -> str:
    """Explain why `program` cannot be run, or return "" if it can."""
    if shutil.which(program, path=search_path):
        return ""
    is_there = "/" in program and os.path.exists(program)
    hint = f" Try `python {program}`." if program.endswith(".py") else ""
    if " " in program and not os.path.exists(program):
        hint = " If that is a whole command, drop the quotes around it."
    cause = "Permission denied" if is_there else "No such file or directory"
    return f"Cannot run {program!r}: {cause}.{hint}"


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


def _die_with_parent() -> Any:
    """Return a `preexec_fn` by which Linux kills the command if this process dies."""
    if sys.platform != "linux" or os.getpid() == 1:  # A container ends with its first process.
        return None
    import ctypes

    prctl, set_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_death_signal, signal.SIGKILL)


def _join_and_enter_bundle(parts: list[str], work: str) -> None:
    """Unpack the code bundle from its parts, and keep it for the driver's workers."""
    with open(os.path.join(work, "parcel.tar.gz"), "w+b") as whole:
        for path in parts:
            with open(path, "rb") as part:
                shutil.copyfileobj(part, whole)
        whole.seek(0)
        enter_bundle(whole, work)


def run(spec: RunnerSpec) -> int:
    """Run the job in this process, and return its exit status."""
    work = spec.get("work") or tempfile.mkdtemp(prefix="roving-")
    spec["folder"] = os.path.expanduser(spec["folder"])
    os.makedirs(work, 0o700, exist_ok=True)
    if (cpus := spec.get("cpus")) and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)
    try:
        if spec.get("bundle"):
            _join_and_enter_bundle(spec["bundle"], work)
        return JobRunner(spec, work).run()
    finally:
        if os.getpid() != 1:
            shutil.rmtree(work, ignore_errors=True)


def main(path: str, seconds_used: str = "0") -> None:
    """Run the job whose `RunnerSpec` is in the file at `path`, and exit with its status."""
    with open(path) as file:
        spec: RunnerSpec = json.load(file)
    folder = os.path.dirname(os.path.abspath(path))
    spec["seconds_used"] = int(seconds_used)
    if work := spec.get("work"):
        spec["work"] = os.path.join(folder, work)
    spec["bundle"] = [os.path.join(folder, part) for part in spec.get("bundle", ())]
    if spec.get("owns_group") and os.getpgrp() == os.getpid():
        Watchdog(os.getpid())
    status = run(spec)
    if spec.get("leaves_status"):
        with contextlib.suppress(OSError), open(os.path.join(folder, "status"), "w") as file:
            file.write(str(status))
    sys.exit(status)
