"""`roving doctor`: trying a target by the path that a real run takes, and judging the result."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from roving import _init, backends
from roving._bundle.requirements import names_needed, release
from roving._core import versions
from roving._core.worker_group import WorkerGroup
from roving._errors import RovingError, UsageError
from roving._runner import probe
from roving._runs import lookup
from roving.backends import Backend, Resources
from roving.connection import Pipe
from roving.process import Process

_SECONDS_TO_WAIT = 300.0
_TRY_AGAIN = "Mend that in the target's settings or on its machines, and run this again."
# Wheels are built for these, and end with an illegal instruction where one is lacking.
_VECTOR_FEATURES = "sse4_2", "avx", "avx2", "fma", "avx512f", "asimd", "sve"

Facts = Mapping[str, Any]


class Finding(NamedTuple):
    """One line of the doctor's report."""

    level: Literal["ok", "warning", "problem"]
    topic: str
    text: str
    fix: str = ""


def examine(on: str | None, options: Mapping[str, Any]) -> list[Finding]:
    """Check access to a target, start a worker there, and compare its machine with this one."""
    settings, targets = lookup.settings_of(on, options)
    backend = backends.create(settings, targets)
    ours = probe.facts([])  # Before an engine's client can add to the path.
    findings = [_can_launch(backend)]
    patience = min(backend.settings.start_timeout, _SECONDS_TO_WAIT)
    given = lookup.arguments(settings.target, options)
    _init.init(**{"start_timeout": settings.start_timeout or patience, **given})
    versions.is_wanted = False
    try:
        answers = _visit(backend)
        findings += _sharing()
    except RovingError as error:
        answers = [str(error)]
    failures = dict.fromkeys(answer for answer in answers if isinstance(answer, str))
    findings += (Finding("problem", "Workers", failure, _TRY_AGAIN) for failure in failures)
    alike: dict[tuple[Finding, ...], list[str]] = {}
    for theirs in (answer for answer in answers if not isinstance(answer, str)):
        alike.setdefault(tuple(_judge(ours, theirs, backend)), []).append(theirs["host"])
    for verdict, hosts in alike.items():
        where = ", ".join(sorted(set(hosts)))
        findings += (
            Finding("ok", "Workers", f"one ran on {where}, and reached this machine."),
            *verdict,
        )
    if not backend.is_here:
        findings += _shadowing(ours, "On this machine, ")
    return findings


def _can_launch(backend: Backend) -> Finding:
    try:
        backend.drivers.check()
    except RovingError as error:
        return Finding("problem", "Access", str(error), _TRY_AGAIN)
    return Finding("ok", "Access", f"{backend.settings.target} answers, and lets you start runs.")


def _sharing() -> Iterator[Finding]:
    """Say how many workers share a job, where the engine gives out only whole machines."""
    group = WorkerGroup(Resources())
    fitting = group.backend.workers.workers_per_job(group.resources)
    text = f"each job is given a whole machine, a driver's too, and {fitting} workers fit in one."
    if 0 < (chosen := group.backend.settings.workers_per_job) < fitting:
        text += f" workers_per_job is {chosen}, so the rest is paid for and idle."
        yield Finding("warning", "Nodes", text, "Leave workers_per_job unset.")
    elif fitting > 1:
        yield Finding("ok", "Nodes", f"{text} A pool fills each.")


def _visit(backend: Backend) -> list[Facts | str]:
    """Start a probe on each kind of host, and return its facts, or why it failed."""
    folders = [""] + [
        backend.storage.path_of(volume)
        for volume in backend.settings.volumes
        if not volume.read_only
    ]
    if backend.storage.is_shared and not backend.isolated:
        folders.append(os.getcwd())
    visits = []
    for _ in range(backend.workers.count_host_kinds()):
        here, there = Pipe()
        visits.append(
            (Process(target=probe.answer, args=(there, folders), name="The worker"), here)
        )
        visits[-1][0].start()
        there.close()
    answers: list[Facts | str] = []
    for process, here in visits:
        try:
            answers.append(here.recv())
        except EOFError:
            process.join()
            answers.append(process._worker.exit_message())
    for process, here in visits:
        here.close()
        process.join()
    return answers


def _judge(ours: Facts, theirs: Facts, backend: Backend) -> Iterator[Finding]:
    own, other = ours["versions"], theirs["versions"]
    if own["python"] == other["python"]:
        yield Finding("ok", "Python", f"{own['python']}, as here.")
    else:
        text = f"{other['python']} at {theirs['executable']}, and {own['python']} here."
        yield Finding(
            "warning", "Python", text, "None is needed, unless results must repeat exactly."
        )
    yield from _packages(own, other, backend.remedy_for_packages())
    yield from _shadowing(theirs, "") or [Finding("ok", "Shadowing", "no package hides another.")]
    yield _cpu(ours, theirs)
    yield _gpus(theirs, backend.settings.worker_gpu)
    for folder, why in theirs["unwritable"].items():
        name = folder or "the temporary folder"
        fix = "Make it on each host, and let that user write there."
        if why:
            yield Finding("problem", "Files", f"{name} cannot be written: {why}.", fix)
        else:
            yield Finding("ok", "Files", f"{name} can be written.")


def _packages(own: Mapping[str, str], other: Mapping[str, str], remedy: str) -> Iterator[Finding]:
    changed = [name for name in versions.differences(own, other) if name != "python"]
    missing = own.keys() - other.keys() - versions.UNIMPORTANT
    for name in changed:
        text = f"{name} is {other[name]}, and {own[name]} here."
        yield Finding("warning", "Packages", text, f"Pin {name}=={own[name]}. {remedy}")
    try:
        needed = names_needed(os.getcwd())
    except UsageError:  # Its Dockerfile knows, or the error comes when it matters.
        needed = {}
    for name in (absent := sorted(needed.keys() - other.keys() - versions.UNIMPORTANT)):
        yield Finding(
            "problem", "Packages", f"{name} is missing, and the project needs it.", remedy
        )
    unmet = [n for n, pin in needed.items() if pin and release(other.get(n, pin)) != release(pin)]
    for name in unmet:
        text = f"{name} is {other[name]}, and the project pins {needed[name]}."
        yield Finding("warning", "Packages", text, remedy)
    if unnamed := sorted(missing - needed.keys()):
        text = f"only this machine has {', '.join(unnamed)}."
        yield Finding("warning", "Packages", text, f"For any that your code imports: {remedy}")
    if not (changed or missing or absent or unmet):
        yield Finding("ok", "Packages", "all that are here are there, in the same versions.")


def _shadowing(facts: Facts, where: str) -> list[Finding]:
    fixes = {
        "PYTHONPATH": "Take that folder out of PYTHONPATH, or unload the module that adds it.",
        "the user's site": "Uninstall it there, or pass -e PYTHONNOUSERSITE=1.",
    }
    return [
        Finding(
            "warning",
            "Shadowing",
            f"{where}{name} {used} in {folder} ({origin}) hides {name} {hidden}.",
            fixes[origin],
        )
        for name, used, folder, origin, hidden in facts["shadowed"]
    ]


def _cpu(ours: Facts, theirs: Facts) -> Finding:
    if ours["machine"] != theirs["machine"]:
        text = f"{theirs['machine']}, and {ours['machine']} here."
        return Finding(
            "warning", "CPU", text, "Build compiled code there, and ship none from here."
        )
    lacking = [
        f for f in _VECTOR_FEATURES if f in ours["cpu_flags"] and f not in theirs["cpu_flags"]
    ]
    if lacking:
        fix = "If a job ends with an illegal instruction, choose newer nodes, or build for these."
        return Finding(
            "warning", "CPU", f"it lacks {', '.join(lacking)}, which this machine has.", fix
        )
    features = [feature for feature in _VECTOR_FEATURES if feature in theirs["cpu_flags"]]
    return Finding("ok", "CPU", f"{', '.join([theirs['machine'], *features])}.")


def _gpus(theirs: Facts, wanted: float) -> Finding:
    gpus, given = theirs["gpus"], ",".join(theirs["gpus_given"])
    if not isinstance(gpus, str):
        return Finding("ok", "GPUs", f"{'; '.join(gpus)}. The job is given {given or 'none'}.")
    if not wanted:
        return Finding("ok", "GPUs", "none were asked for. To try one, add --gpu 1.")
    text = f"the job is given {given or 'none'}, but {gpus}."
    return Finding("problem", "GPUs", text, "Ask for nodes that have NVIDIA's driver.")
