"""Installs a project's packages, and then Roving's, in an image, on a host or in a pod.

It runs beside `plan.json` and the project's files. micromamba reads conda's packages and uv all
the others. Each is fetched with pip unless the machine has it, and is not left behind.

There are up to four steps: conda, the lock file, the requirements, and Roving's needs. What one
step has chosen is a constraint on the later ones, so a conflict fails and names the package.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import os
import re
import shlex
import shutil
import site
import ssl
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from email.parser import HeaderParser
from importlib import metadata, util
from pathlib import Path
from typing import Any

PLAN, FROM_POETRY = "plan.json", "from_poetry.py"
_HERE = os.path.dirname(os.path.abspath(__file__))
_OLDEST_UV = "0.11.12"  # The first whose `pip install` has --no-editable.
_POETRY_CORE = "poetry-core>=2.2,<3"  # The first that reads [dependency-groups].
_LIBRARIES = "purelib", "platlib"
_BORROWED = "BORROWED"  # Marks the record of a package that is not in the venv itself.
_UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "keyring-provider": "UV_KEYRING_PROVIDER",
    "timeout": "UV_HTTP_TIMEOUT",
}
_ORDER_OF_INDEXES = "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX_STRATEGY"
# micromamba is not on pip's index, but conda's own library is, and can get it from a channel.
_GET_MICROMAMBA = """\
import asyncio, os, sys, rattler
async def get(prefix, *channels):
    here = rattler.VirtualPackage.detect()
    found = await rattler.solve(list(channels), ["micromamba>=2"], virtual_packages=here)
    await rattler.install(found, prefix, cache_dir=prefix + "-cache", show_progress=False)
try:
    asyncio.run(get(*sys.argv[1:]))
except Exception as error:
    print(error, file=sys.stderr, flush=True)
    os._exit(1)
os._exit(0)  # Its threads can crash an interpreter that is shutting down.
"""
JAX_FOR_CUDA = "jax[cuda"
JAX_PLUGIN = "jax[-_](cuda|rocm)"
"""The start of the name of a package with which JAX uses a GPU. Two of them would clash."""
# Git reads no netrc file but the one at home.
_GIT_HELPER = """\
import netrc, os, sys
host = dict(line.strip().partition("=")[::2] for line in sys.stdin).get("host", "")
login = netrc.netrc(os.environ["NETRC"]).authenticators(host.partition(":")[0])
if login:
    print(f"username={login[0]}\\npassword={login[2]}")
"""


class CommandFailed(Exception):
    """What a program said as it failed."""


class Installer:
    """Carries out a plan, as `_bundle.environment` writes it, in the working folder."""

    def __init__(self, plan: dict[str, Any], scratch: str, may_have_gpu: bool) -> None:
        self._plan, self._scratch, self._may_have_gpu = plan, scratch, may_have_gpu
        self._variables = {**os.environ, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self._variables["PROJECT_ROOT"] = os.getcwd()  # uv knows it, and pip must be told.
        self._python = sys.executable
        self._held: dict[str, str] = {}
        if "NETRC" in os.environ:
            self._lend_logins_to_git()
        self._pip = self._find_pip()
        self._pip_settings = self._read_pip_settings()
        self._uv = self._find_uv()

    def install(self, prefix: str, has_system_packages: bool) -> None:
        """Install the packages under `prefix`, or with none, in the Python that runs this."""
        if prefix:
            self._python = os.path.join(prefix, "bin", "python")
        with contextlib.ExitStack() as stack:
            if self._plan["conda"]:
                self._make_conda_environment(prefix)
            elif prefix and has_system_packages:
                stack.enter_context(self._venv_over_this_python(prefix))
            elif prefix:
                self._run(sys.executable, "-m", "venv", prefix)
            self._install_packages()

    def _install_packages(self) -> None:
        plan = self._plan
        if plan["poetry"]:
            self._read_poetry()
        before = self._installed()
        if plan["conda"]:  # Its `pip` section may replace a package, as it does under conda.
            self._held = {name: v for name, v in before.items() if name not in plan["named"]}
        if plan["lock"]:
            self._install_lock()
            self._hold(before, ())
        if plan["sources"]:
            self._install_requirements()
        self._hold(before, plan["named"])
        self._add(self._needs())
        if plan["optional"]:
            try:
                self._add(plan["optional"])
            except CommandFailed as failure:
                print(f"Roving's `rl` extra is left out. {failure}")

    def _needs(self) -> list[str]:
        """Return Roving's needs, less the gigabytes of CUDA where they would be of no use."""
        needs: list[str] = self._plan["needs"]
        others = [need for need in needs if not need.startswith(JAX_FOR_CUDA)]
        if others == needs or not self._may_have_gpu:
            return others
        return others if any(re.match(JAX_PLUGIN, name) for name in self._installed()) else needs

    def _make_conda_environment(self, prefix: str) -> None:
        conda = self._plan["conda"]
        described = {key: conda[key] for key in ("channels", "dependencies")}
        path = self._write("environment.yml", [json.dumps(described)])
        command = self._find_micromamba(), "create", "--yes", "--prefix", prefix
        cache = {"MAMBA_ROOT_PREFIX": os.path.join(self._scratch, "mamba")}
        self._run(*command, "--file", path, **cache)
        if conda["variables"]:  # Nothing activates the environment, so Python sets them itself.
            with open(self._site_packages() / "conda-variables.pth", "w") as file:
                for pair in conda["variables"].items():
                    file.write(f"import os; os.environ.setdefault{pair!a}\n")

    @contextlib.contextmanager
    def _venv_over_this_python(self, prefix: str) -> Iterator[None]:
        """Make a venv that ends as this Python would, if a pod were allowed to install into it.

        uv looks only in the venv, so it is shown a record there of each package that this Python
        has. It keeps one that fits, and to replace one it removes only the record.
        """
        self._run(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", prefix)
        folder = self._site_packages()
        for package in metadata.distributions(path=[*{*map(sysconfig.get_path, _LIBRARIES)}]):
            _write_record(folder, package)
        # This Python may itself be a venv's, which --system-site-packages passes over.
        lines = (f"import site; site.addsitedir({each!a})\n" for each in site.getsitepackages())
        if sys.prefix != sys.base_prefix:
            (folder / "roving-base.pth").write_text("".join(lines))
        yield
        for mark in list(folder.glob(f"*.dist-info/{_BORROWED}")):
            shutil.rmtree(mark.parent)
        _copy_scripts(Path(sysconfig.get_path("scripts")), Path(self._python))

    def _site_packages(self) -> Path:
        ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
        return Path(self._run(self._python, "-c", ask).strip())

    def _read_poetry(self) -> None:
        plan, library = self._plan, os.path.join(self._scratch, "poetry")
        try:
            self._run_install("--target", library, _POETRY_CORE, folder=self._scratch)
        except CommandFailed as failure:
            raise CommandFailed(
                f"{failure}\n\nRoving reads Poetry's files with poetry-core."
            ) from None
        command = self._python, "-S", os.path.join(_HERE, FROM_POETRY), *plan["poetry"]
        found = json.loads(self._run(*command, PYTHONPATH=library))
        plan["constraints"].append(found["pins"])
        plan["named"] += found["named"]
        plan["has_own_index"] |= any(index["default"] for index in found["indexes"])

    def _install_lock(self) -> None:
        """A lock names each file's address. Behind a mirror, its hash finds the same file."""
        lock, by_hash, extras = self._plan["lock"], self._plan["by_hash"], self._plan["extras"]
        has_mirror = self._has_no_index() or "index-url" in self._pip_settings
        if lock == "uv.lock":
            export = ["export", "--frozen", "--no-emit-project", "--no-editable"]
            export += ["--no-emit-package", "roving", *extras]
            extras = []  # The export has chosen.
            by_hash = self._run_uv(*export).replace("\\\n", " ").splitlines()
            # Its paths are from the workspace's root.
            lock = os.path.join(self._plan["workspace"], "pylock.exported.toml")
            self._run_uv(*export, "--format", "pylock.toml", "--output-file", lock)
        pins = [line for line in by_hash if re.match(r"[\w.-]+==.*--hash=", line)]
        if has_mirror:
            self._install_from_mirror(pins)
        self._run_install("-r", lock, *extras)

    def _install_from_mirror(self, pins: list[str]) -> None:
        """Install those pins that the machine's mirror has. It may lack private packages."""
        while pins:
            try:
                self._run_install("--no-deps", "-r", self._write("locked.txt", pins))
                return
            except CommandFailed as failure:
                named = re.findall(r"([\w.-]+)(?:\{.*?\})?==", str(failure))
            rest = [pin for pin in pins if canonical(pin.partition("==")[0]) not in named]
            pins = rest if rest != pins else []

    def _install_requirements(self) -> None:
        plan = self._plan
        bounds = [re.sub(r"\[.*\]", "", need) for need in plan["needs"]]
        arguments = [*self._project_indexes(), *plan["sources"], *self._limits(bounds)]
        try:
            self._run_install(*arguments)
        except CommandFailed as failure:
            raise self._explained(failure, plan["needs"]) from None

    def _add(self, needs: list[str]) -> None:
        """Install from the project's index, or else the machine's: PyTorch's has none of these."""
        arguments = [*self._limits([]), *needs]
        try:
            try:
                self._run_install(*self._project_indexes(), *arguments)
            except CommandFailed:
                if not self._plan["has_own_index"]:
                    raise
                self._run_install(*arguments, folder=self._scratch)
        except CommandFailed as failure:
            raise self._explained(failure, needs) from None

    def _explained(self, failure: CommandFailed, needs: list[str]) -> CommandFailed:
        said = " ".join(str(failure).split())
        named = [need for need in needs if re.sub(r"\[.*\]", "", need) in said]
        if not named or "Because" not in said:
            return failure
        return CommandFailed(
            f"{failure}\n\nRoving needs {', '.join(named)}, and changes no version that the "
            f"project has chosen. If they conflict, change the pin in {self._plan['origin']}."
        )

    def _limits(self, bounds: list[str]) -> list[str]:
        pins = [f"{name}=={version}" for name, version in self._held.items()]
        paths = [self._write("held.txt", [*pins, *bounds])]
        paths += map(os.path.abspath, self._plan["constraints"])
        paths += self._pip_settings.get("constraint", "").split()
        excluded = self._write("excluded.txt", self._plan["excluded"])
        return ["--excludes", excluded, *(word for path in paths for word in ("-c", path))]

    def _project_indexes(self) -> list[str]:
        indexes = self._plan["indexes"]
        return ["-r", self._write("indexes.txt", indexes)] if indexes else []

    def _hold(self, before: dict[str, str], named: Iterable[str]) -> None:
        """What a base image brought is not the project's choice, unless the project names it."""
        for name, version in self._installed().items():
            if before.get(name) != version or name in named:
                self._held[name] = version

    def _installed(self) -> dict[str, str]:
        listed = json.loads(self._run_uv("pip", "list", "--format=json", folder=self._scratch))
        return {canonical(each["name"]): each["version"] for each in listed}

    def _run_install(self, *arguments: str, folder: str = ".") -> None:
        options = ["--break-system-packages", "--no-editable", *self._plan["options"]]
        if self._has_no_index():
            options.append("--no-index")
        if self._plan["merges_indexes"] and os.environ.keys().isdisjoint(_ORDER_OF_INDEXES):
            options.append("--index-strategy=unsafe-best-match")  # As pip chooses among them.
        self._run_uv("pip", "install", *options, *arguments, folder=folder)

    def _run_uv(self, *arguments: str, folder: str = ".") -> str:
        """uv reads none of pip's settings, so it is given the machine's."""
        settings = dict(self._pip_settings)
        if self._plan["has_own_index"] and folder != self._scratch:
            settings.pop("index-url", None)
        links = settings.pop("find-links", "").split()
        settings["find-links"] = ",".join(x for x in links if "://" in x or os.path.exists(x))
        settings.setdefault("cert", ssl.get_default_verify_paths().cafile or "")
        variables = {
            name: " ".join(settings[key].split())
            for key, name in _UV_VARIABLES.items()
            if settings.get(key) and (name not in os.environ or key == "cert")
        }
        variables.update(UV_PYTHON=self._python, UV_PYTHON_DOWNLOADS="never")
        return self._run(self._uv, "--quiet", *arguments, folder=folder, **variables)

    def _has_no_index(self) -> bool:
        return self._pip_settings.get("no-index", "").lower() in ("1", "true", "yes", "on")

    def _find_pip(self) -> list[str]:
        if util.find_spec("pip"):
            return [sys.executable, "-m", "pip"]
        self._run(sys.executable, "-m", "venv", folder := os.path.join(self._scratch, "pip"))
        return [os.path.join(folder, "bin", "python"), "-m", "pip"]

    def _read_pip_settings(self) -> dict[str, str]:
        pairs = [
            line.partition("=") for line in self._run(*self._pip, "config", "list").split("\n")
        ]
        return {
            key[len(section) :]: ast.literal_eval(value)
            for section in ("global.", "install.", ":env:.")
            for key, _, value in pairs
            if key.startswith(section)
        }

    def _find_uv(self) -> str:
        wanted = self._plan["uv_version"]
        found = None if wanted else shutil.which("uv")
        if found and _numbers(self._run(found, "--version")) >= _numbers(_OLDEST_UV):
            return found
        bounds = ",".join(filter(None, (f">={_OLDEST_UV}", wanted)))
        return os.path.join(self._fetch(f"uv{bounds}"), "bin", "uv")

    def _find_micromamba(self) -> str:
        if found := shutil.which("micromamba"):
            return found
        library, prefix = self._fetch("py-rattler>=0.9"), os.path.join(self._scratch, "micromamba")
        said = []
        channels = self._plan["conda"]["channels"]
        mirrors = [channel for channel in channels if "://" in channel]
        for channel in dict.fromkeys([*mirrors, "conda-forge", *channels]):
            try:
                command = sys.executable, "-c", _GET_MICROMAMBA, prefix, channel
                self._run(*command, PYTHONPATH=library)
            except CommandFailed as failure:
                said.append(f"{channel}: {failure}")
            else:
                return os.path.join(prefix, "bin", "micromamba")
        raise CommandFailed(
            "\n".join([*said, "No channel gave micromamba. Put it on the PATH there."])
        )

    def _fetch(self, tool: str) -> str:
        """Return the folder that now holds a tool's wheel, unpacked."""
        folder = tempfile.mkdtemp(dir=self._scratch)
        command = [*self._pip, "install", "--quiet", "--no-cache-dir", "--no-compile", "--no-deps"]
        command += ["--only-binary=:all:", "--target", folder, tool]
        said = ""
        for indexes in filter(None, (self._project_indexes(), ["--no-input"])):
            try:
                self._run(*command, *indexes, PIP_USER="0", PIP_REQUIRE_HASHES="0")
            except CommandFailed as failure:
                said = str(failure)
            else:
                return folder
        raise CommandFailed(
            f"{said}\n\nRoving installs packages with {tool}, which pip could not get."
        )

    def _lend_logins_to_git(self) -> None:
        count = int(os.environ.get("GIT_CONFIG_COUNT", 0))
        helper = shlex.join([sys.executable, "-I", self._write("logins.py", [_GIT_HELPER])])
        self._variables[f"GIT_CONFIG_KEY_{count}"] = "credential.helper"
        self._variables[f"GIT_CONFIG_VALUE_{count}"] = f"!{helper}"
        self._variables["GIT_CONFIG_COUNT"] = str(count + 1)

    def _write(self, name: str, lines: Iterable[str]) -> str:
        with open(path := os.path.join(self._scratch, name), "w", encoding="utf-8") as file:
            file.write("\n".join(lines))
        return path

    def _run(self, *command: str, folder: str = ".", **variables: str) -> str:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**self._variables, **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            said = done.stderr.strip() or done.stdout.strip()
            raise CommandFailed(said or f"{command[0]} ended with status {done.returncode}.")
        return done.stdout


def canonical(name: str) -> str:
    """A package's name as indexes spell it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _write_record(library: Path, package: metadata.Distribution) -> None:
    """Write a `.dist-info` that describes the package, and owns none of its files."""
    text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
    fields = HeaderParser().parsestr(text)
    if not (fields["Name"] and fields["Version"]):
        return
    folder = (
        library / f"{canonical(fields['Name']).replace('-', '_')}-{fields['Version']}.dist-info"
    )
    files = {"METADATA": text, _BORROWED: ""}
    if origin := package.read_text("direct_url.json"):
        files["direct_url.json"] = origin
    files["RECORD"] = "".join(f"{folder.name}/{name},,\n" for name in (*files, "RECORD"))
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content, "utf-8")


def _copy_scripts(folder: Path, python: Path) -> None:
    """Give a venv this Python's scripts, so that one such as `torchrun` sees its packages."""
    ours = Path(sys.executable).parent.resolve(), Path(sys.executable).resolve()
    for script in folder.glob("*"):
        with contextlib.suppress(OSError), script.open("rb") as file:
            first = re.match(rb"#!\s*(\S+)", line := file.readline(4096))
            named = Path(os.fsdecode(first[1]) if first else "")
            copy = python.with_name(script.name)
            if first and (named.parent.resolve(), named.resolve()) == ours and not copy.exists():
                copy.write_bytes(b"#!" + os.fsencode(python) + line[first.end() :] + file.read())
                copy.chmod(0o755)


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:3]))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix", nargs="?", default="")
    parser.add_argument("--system-site-packages", action="store_true")
    parser.add_argument("--image", action="store_true", help="it will run on other machines")
    given = parser.parse_args()
    may_have_gpu = given.image or os.path.exists("/dev/nvidiactl")
    with open(os.path.join(_HERE, PLAN)) as file:
        plan = json.load(file)
    os.makedirs(project := os.path.join(_HERE, plan["folder"]), exist_ok=True)
    os.chdir(project)
    with tempfile.TemporaryDirectory(prefix="roving-") as scratch:
        try:
            Installer(plan, scratch, may_have_gpu).install(given.prefix, given.system_site_packages)
        except CommandFailed as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()
