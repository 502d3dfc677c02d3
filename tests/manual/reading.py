"""A reader who takes a page's commands and programs in order, and runs them in an empty project."""

import os
import re
import signal
import socket
import subprocess
import textwrap
from collections import deque
from pathlib import Path
from typing import NamedTuple

from support import wait_until

import roving

PROJECT = Path(__file__).parents[2]
# The examples in docstrings are fragments, so the pages that are made of them are left out.
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
PAGES = [page for page in PAGES if not page.name.endswith("api.md")]
PAGE_OF = {f"test_{page.stem.lower().replace('-', '_')}": page for page in PAGES}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^.*<<END\n(?s:.*?)^END$|^(?:.*\\\n)*.+", re.M)

# By how they begin.
NOT_RUN = {
    "make ": "CI runs `make test`, and the demo is `roving train` for two minutes",
    "az ": "it needs an Azure account",
    "kubectl apply": "the claim's storage class is Azure's",
    "ssh -L": "it needs a login node",
    "roving cp data results:": "it needs a claim, as tests/clusters/containers has",
    "roving up ": "it needs hosts, as tests/clusters/hosts/test_ssh.py has",
    "roving down ": "it needs hosts, as tests/clusters/hosts/test_ssh.py has",
    "tensorboard --logdir": "tests/extras/test_sinks.py reads the same files",
    "[project.entry-points.": "examples/gridengine is installed so, in the lab",
    "import functools\nimport os": "tests/backends/test_rendering.py runs this backend",
    "import subprocess\n\nimport pytest": "it needs PBS; examples/gridengine/tests is the same",
}

# All that differs between a page and what is run, but for a test's own `instead`.
SMALLER = {
    r'(-on |\bon="|ROVING_BACKEND=)\w+': r"\1local",
    r" --(gpu|nodes) \d+|, gpu=1": "",
    r"(--workers |--replicas |workers=|n_jobs=|Pool\(|Ring\()\d+": r"\g<1>2",
    r"resize\(16\)": "resize(3)",
    r"seed=0\.\.11": "seed=0..1",
    r"roving train (?!.*--detach).*": r"\g<0> --steps 1 --set episode_steps=20",
    r"rl\.train\((.*)steps=\w+": r"rl.train(\1steps=1, episode_steps=20",
}

# A submission to one of these is first rendered for it, as the page has it, with `--dry-run`.
SUBMISSION = re.compile(r"roving (run|train|sweep)(?= .*--on )")
TARGETS = """
    registry = "registry.invalid"
    interface = "127.0.0.1"
    targets.aks.backend = "kubernetes"
"""

SQUARES = ", 998001]"
SAYS_ITS_RANK = "import os; print('rank', os.environ.get('RANK'))"
KEEPS_A_POOL = """
    import os, time, roving
    with roving.Pool(1) as pool:
        while not os.path.exists("enough"):
            pool.map(time.sleep, [0.05] * 4)
    print("Had enough.")
"""


class Step(NamedTuple):
    language: str
    text: str


def all_steps(page):
    for language, text in BLOCK.findall(page.read_text()):
        if language == "sh":
            for command in COMMAND.findall(text):
                yield Step("sh", re.sub(r"\\\n\s*| +# .*", "", command))
        elif language != "text":
            yield Step(language, text)


def steps(page):
    return deque(step for step in all_steps(page) if not step.text.startswith(tuple(NOT_RUN)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_workers(run, count):
    wait_until(lambda: len(roving.Run(run).status().workers) == count, f"{count} workers")


def files(reader, pattern):
    return [path.name for path in sorted(reader.folder.glob(pattern)) if path.stat().st_size]


class Reader:
    def __init__(self, page, folder, compiled):
        self.steps = steps(page)
        self.folder = folder
        port = free_port()
        self.instead = {
            r"\b9900\b": str(port),
            r"roving serve(?!.*--port)": rf"\g<0> --port {port}",
        }
        self.started = []
        self._definitions = ["set -eo pipefail"]
        self._variables = os.environ | {
            "ROVING_HOME": str(folder.parent / "home"),
            "PYTHONUNBUFFERED": "1",
            # So that no mistake can reach a real engine.
            "KUBECONFIG": str(folder.parent / "no-cluster"),
            "DOCKER_HOST": f"unix://{folder.parent}/no-engine",
            # These trainings take one step, so nearly all of their time goes to compiling.
            "XLA_FLAGS": "--xla_backend_optimization_level=0",
            "JAX_COMPILATION_CACHE_DIR": str(compiled),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self.write("roving.toml", TARGETS)

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def save(self, name):
        """The next step is a file."""
        self.write(name, self.steps.popleft().text)

    def follow(self, up_to=None):
        """Runs the steps before the one that begins so, or all, and returns what they printed."""
        said = ""
        while self.steps and not (up_to and self.steps[0].text.startswith(up_to)):
            language, text = self.steps[0]
            assert language in ("sh", "python"), f"Save this, or list it in NOT_RUN:\n{text}"
            said += self.python() if language == "python" else self._command()
        assert self.steps or not up_to, f"No step begins with {up_to!r}."
        return said

    def python(self, given="", then=""):
        """Runs the next step after what the page takes for granted, and before a check."""
        language, text = self.steps.popleft()
        assert language == "python", text
        parts = textwrap.dedent(given), self._smaller(text), textwrap.dedent(then)
        self.write("block.py", "\n".join(parts))
        return self.shell("python block.py")

    def start(self, command, says=""):
        """Leaves the next step going, as in another terminal, once it has said that."""
        text = self.steps.popleft().text
        assert text.startswith(command), text
        process, log = self._start(self._smaller(text))
        wait_until(lambda: says in log.read_text() or process.poll() is not None, says)
        assert says in log.read_text(), f"{text}\n{log.read_text()}"
        return process

    def define(self, line):
        """For the shell of every later step."""
        self._definitions.append(line)

    def shell(self, command):
        process, log = self._start(command)
        assert process.wait() == 0, f"{command}\n{log.read_text()}"
        return log.read_text()

    def close(self):
        for process in self.started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _command(self):
        text = self.steps.popleft().text
        if re.match(r"cd |export |\w+\(\)", text):
            self.define(self._smaller(text))
            return ""
        if SUBMISSION.search(text):
            self.shell(SUBMISSION.sub(r"\g<0> --dry-run", text))
        return self.shell(self._smaller(text))

    def _smaller(self, text):
        for pattern, replacement in (SMALLER | self.instead).items():
            text = re.sub(pattern, replacement, text)
        return text

    def _start(self, command):
        log = self.folder.parent / f"{len(self.started)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-c", "\n".join([*self._definitions, command])],
                cwd=self.folder,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.started.append(process)
        return process, log
