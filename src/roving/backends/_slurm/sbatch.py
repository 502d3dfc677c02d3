"""The options of `sbatch`: Roving's own for a request, and the user's, which win over them.

Coming last is not enough to win, since `sbatch` refuses two ways of asking for one thing. Options
go as arguments, since `#SBATCH` lines have no sure quoting.
"""

import math
import os
import re
import signal
from collections.abc import Iterable

from roving._errors import UsageError
from roving.backends import BatchRequest, Settings
from roving.backends._options import words_of

WORKERS_OF = "roving-workers-of:"
"""Begins the comment of a workers' job, which then names its driver's job."""

_LETTERS = {
    "a": "array", "A": "account", "c": "cpus-per-task", "d": "dependency", "e": "error",
    "G": "gpus", "M": "clusters", "n": "ntasks", "N": "nodes", "o": "output", "p": "partition",
    "q": "qos", "t": "time", "W": "wait", "x": "exclude",
}  # fmt: skip
_REFUSED = (
    "array", "wrap", "wait", "test-only", "export", "requeue", "no-requeue", "output", "error",
)  # fmt: skip
# For each of Roving's options, those of the user's that ask for the same thing.
_RIVALS = {
    "cpus-per-task": {"cpus-per-task", "cpus-per-gpu"},
    "mem": {"mem", "mem-per-cpu", "mem-per-gpu"},
    "gres": {"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"},
    "ntasks-per-node": {"ntasks", "ntasks-per-node", "ntasks-per-gpu"},
}
_LISTS = "gres", "exclude", "dependency"
_KNOWN = {"signal", *_LETTERS.values(), *_REFUSED}.union(*_RIVALS.values(), _RIVALS)
_WORKERS_WARNING, _DRIVERS_WARNING = 120, 60
# Slurm's signal may come a minute early, which is too much of a short limit.
_SHORTEST_WARNED = 600


class UsersOptions:
    """The setting `sbatch`, read as `sbatch` would read it."""

    def __init__(self, setting: Iterable[str]) -> None:
        self._options: list[tuple[str, list[str]]] = []
        for word in words_of(setting):
            if word.startswith("-"):
                self._options.append((_name_of(word), []))
            self._options[-1][1].append(word)
        self.values = {name: _value_of(words) for name, words in self._options}
        """The last value of each option, by its long name."""

    def refuse_rovings(self) -> None:
        for name, (word, *_) in self._options:
            if name in _REFUSED:
                flag = word.partition("=")[0] if word.startswith("--") else word[:2]
                raise UsageError(f"The setting `sbatch` cannot have {flag}, which Roving decides.")

    def words(self, without: Iterable[str]) -> list[str]:
        return [word for name, words in self._options if name not in without for word in words]

    def replaces(self, option: str) -> bool:
        """Whether they ask, in any of Slurm's ways, for what one of Roving's options would."""
        for_tasks = self.values.get("tres-per-task", "")
        if option == "gres" and re.search(r"\bgpu\b", f"{self.values.get('gres')} {for_tasks}"):
            return True
        if option == "cpus-per-task" and re.search(r"\bcpu\b", for_tasks):
            return True
        return not _RIVALS.get(option, set()).isdisjoint(self.values)

    @property
    def seconds(self) -> float | None:
        """The limit that `--time` gives, which Slurm rounds up to minutes. 0 is no limit."""
        text = self.values.get("time", "")
        if text.upper() in ("INFINITE", "UNLIMITED"):
            return 0
        if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
            return None
        parts = list(map(int, found[2].split(":")))
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
        return 60 * math.ceil(seconds / 60) + 86400 * int(found[1] or 0)

    @property
    def warning(self) -> tuple[str, int]:
        """The signal that `--signal` names, and its seconds before the limit; or "" and 0."""
        if (text := self.values.get("signal")) is None:
            return "", 0
        names = {str(each.value): each.name[3:] for each in signal.Signals}
        found = re.fullmatch(r"(?:[RB]{1,2}:)?(?:SIG)?(\w+)(?:@(\d+))?", text.upper())
        name = names.get(found[1], found[1]) if found else ""
        if not found or name not in set(names.values()) - {"KILL", "STOP"}:
            raise UsageError(
                f"The setting `sbatch` has --signal={text}, which names no signal that a command "
                "can handle. Write it as --signal=USR1@120."
            )
        return name, int(found[2] or 0)


def _name_of(word: str) -> str:
    if not word.startswith("--"):
        return _LETTERS.get(word[1:2], word)
    given = word[2:].partition("=")[0]
    # Slurm takes the beginning of a long option for the whole.
    longer = sorted(name for name in _KNOWN if name.startswith(given))
    return longer[0] if longer else given


def _value_of(words: list[str]) -> str:
    first = words[0]
    return " ".join(words[1:]) or (first.partition("=")[2] if first[:2] == "--" else first[2:])


def options_for(request: BatchRequest, settings: Settings, folder: str) -> list[str]:
    """Return the options of a request, but for its cluster. `folder` has the jobs' own files."""
    options, needs = settings.options, request.needs
    users, nodes = UsersOptions(options.sbatch), settings.nodes if request.is_driver else 1
    seconds = request.seconds if users.seconds is None else users.seconds
    cap = f"%{request.at_once}" if request.at_once else ""
    gpus = ":".join(filter(None, ["gpu", options.gpu_type, str(needs.gpu)]))
    own: dict[str, object] = {
        "array": request.tasks > 1 and f"0-{request.tasks - 1}{cap}",
        "job-name": request.name,
        "export": "ALL",
        "output": "/dev/null",
        "ntasks-per-node": 1,
        "cpus-per-task": math.ceil(needs.cpu or 1),
        "mem": needs.memory and f"{needs.memory}M",
        "gres": needs.gpu and gpus,
        "partition": options.queue or options.partition,
        **{key: getattr(options, key) for key in ("account", "qos", "constraint")},
        "time": math.ceil(seconds / 60),
        "nodes": nodes,
        "exclude": ",".join(request.avoid),
        "dependency": _dependency(request),
        # Otherwise it would stay in the queue for ever, and so would those that follow it.
        "kill-on-invalid-dep": request.after_success and "yes",
    }
    own = {name: value for name, value in own.items() if not users.replaces(name)}
    if {"gpus-per-task", "tres-per-task"} & users.values.keys() and "ntasks-per-node" in own:
        own["ntasks"] = users.values.get("nodes", nodes)  # Slurm demands it with those.
    for name in _LISTS:  # The user's would otherwise take the place of Roving's, and not add to it.
        own[name] = ",".join(map(str, filter(None, (own.get(name), users.values.get(name)))))
    words = [f"--{name}={value}" for name, value in own.items() if value]
    if request.is_driver:
        words += *_driver_options(settings, seconds, users), f"--comment=roving:{folder}"
    else:  # The pool replaces a lost worker, so Slurm is not to.
        warning = math.ceil(min(_WORKERS_WARNING, (seconds or math.inf) / 4))
        words += "--no-requeue", f"--signal=B:USR1@{warning}"
        if driver := os.environ.get("SLURM_JOB_ID"):
            words.append(f"--comment={WORKERS_OF}{driver}")
    return words + users.words(without=(*_LISTS, "signal", "clusters"))


def _dependency(request: BatchRequest) -> str:
    """Return what a request waits for. A job that Slurm requeues has not ended."""
    others = set(request.after).difference(request.after_success)
    kinds = {
        "afterany": sorted({job.partition("_")[0] for job in others}),
        "afterok": request.after_success,
    }
    return ",".join(":".join([kind, *jobs]) for kind, jobs in kinds.items() if jobs)


def _driver_options(settings: Settings, seconds: float, users: UsersOptions) -> list[str]:
    words = ["--no-kill"] if settings.nodes > 1 else []
    words.append("--requeue" if settings.requeue > 0 else "--no-requeue")
    # The job runner minds a limit that it knows. The signal is for any other, and preemption.
    if not 0 < seconds < _SHORTEST_WARNED:
        # With R, a job may begin though a reservation will cut it short.
        who = "RB" if re.match(r"B?RB?:", users.values.get("signal", "").upper()) else "B"
        words.append(f"--signal={who}:USR1@{max(users.warning[1], _DRIVERS_WARNING)}")
    return words
