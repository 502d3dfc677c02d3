"""The recipe of a project's image: its Dockerfile, its build context, and a hash of the two.

The hash says whether the image has been built before. The context is a copy of the project, so that
`COPY . .` cannot put secrets in an image, and so that pip is never asked for `roving`, which on an
index is someone else's package.
"""

import glob
import hashlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from roving._bundle import credentials, dockerfile, environment, user_files
from roving._bundle.credentials import Logins, text_with_logins
from roving._bundle.environment import INSTALLER, InstallPlan
from roving._bundle.requirements import names_pinned, of_roving, without_roving
from roving._bundle.snapshot import Rules, Snapshot
from roving._config import Settings, read_text
from roving._runner.installer import JAX_FOR_CUDA, JAX_PLUGIN, PLAN
from roving._runner.paths import folders_above

_REQUIREMENTS = re.compile(r"(.*/)?(.*requirements.*\.txt|requirements/.*\.txt|pyproject\.toml)")

_DEPENDENCY_FILES = (
    "*requirements*.txt", "requirements/*.txt", "constraints*.txt", "pyproject.toml", "setup.py",
    "setup.cfg", "*.lock", "pylock.toml", "environment.y*ml",
)  # fmt: skip
_LISTS = PLAN, ".txt", ".toml", ".lock", ".cfg"
_IGNORE_FILES = ".dockerignore", ".gitignore", ".rovingignore"
_SENT, _CONDA_PREFIX = "/opt/roving-install", "/opt/environment"
# What the project pins stays as the Dockerfile has installed it. A venv that uv made has no pip.
_ADD_ROVINGS_NEEDS = """\
USER 0
RUN python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || exit 0; \\
 if python3 -c 'import pip' 2>/dev/null; then pip='python3 -m pip'; \\
 elif command -v uv >/dev/null; then pip='uv pip'; export UV_PYTHON=$(command -v python3); \\
 else exit 0; fi; \\
 $pip list --format=freeze | grep -iE {pinned} >/tmp/pins.txt; \\
 {choose}PIP_BREAK_SYSTEM_PACKAGES=1 UV_BREAK_SYSTEM_PACKAGES=1 \\
 $pip install --no-cache-dir -c /tmp/pins.txt {needs} && rm /tmp/pins.txt
"""


class Context(NamedTuple):
    """The project's files with which its own Dockerfile is built."""

    names: list[str]
    rewritten: Mapping[str, str]
    """The text of each file that goes without its indexes' logins."""
    credentials: list[str]
    """The names of the credentials that are left out."""


def of_project(root: str, settings: Settings, volumes: Collection[str], logins: Logins) -> Context:
    """Choose the context: what is shipped, and the ignored files that the Dockerfile names.

    Where nothing is shipped, what Git ignores is there too, as it is for `docker build`.
    """
    root = os.path.realpath(root)
    rules, unwanted = Rules.of_image(root), set(map(os.path.realpath, volumes))
    named = {os.path.relpath(os.path.join(root, path), root) for path in settings.include}
    skipped: dict[str, str] = {}

    def walk(folder: str) -> Iterator[str]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = os.path.relpath(entry.path, root)
            reason = "a volume" if entry.path in unwanted else rules.reason_to_skip(entry)
            if reason is not None and name not in named:
                skipped[name] = reason
            elif entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path)
            elif entry.is_file() or entry.is_symlink():
                yield name

    if settings.ship:
        snapshot = Snapshot(root, settings.include, None, volumes)
        skipped |= snapshot.skipped
        names = {name for name in snapshot.paths if os.path.isfile(os.path.join(root, name))}
        names |= snapshot.links.keys()
        for name in snapshot.for_image:
            names.update(walk(path) if os.path.isdir(path := os.path.join(root, name)) else [name])
        if os.path.isfile(os.path.join(root, ".dockerignore")):
            names.add(".dockerignore")  # Docker must see it, though it may name itself.
    else:
        names = set(walk(root))
    rewritten = {}
    for name in sorted(names - named):
        text = text_with_logins(os.path.join(root, name))
        if text and (rest := logins.take(text, name)) != text:
            rewritten[name] = rest
    left_out = sorted(name for name, why in skipped.items() if why == credentials.REASON)
    return Context(sorted(names), rewritten, left_out)


def fill(folder: Path, root: str, context: Context) -> None:
    """Copy a context into `folder`, without logins and without Roving as a requirement."""
    for name in context.names:
        source, copy, text = os.path.join(root, name), folder / name, context.rewritten.get(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _REQUIREMENTS.fullmatch(name) and os.path.isfile(source):
            text = read_text(source, errors="replace") if text is None else text
            text = without_roving(text, name)[0]
        if text is not None:
            copy.write_bytes(text.encode())
            continue
        try:
            os.link(source, copy, follow_symlinks=False)
        except OSError:  # Another file system.
            shutil.copy2(source, copy, follow_symlinks=False)


def _extras_copied(root: str, names: Collection[str]) -> Iterator[str]:
    """Yield the extras of Roving that these files ask for."""
    for name in filter(_REQUIREMENTS.fullmatch, names):
        if os.path.isfile(path := os.path.join(root, name)):
            yield from without_roving(read_text(path, errors="replace"), path)[1]


class Recipe(NamedTuple):
    """All that an image is built from."""

    origin: str
    dockerfile: str
    context: Context | None
    """The project's files to build with, or None for just `files`."""
    files: dict[str, bytes]
    """The installer's files, where Roving has written the Dockerfile."""
    platform: str
    logins: Logins
    """What the build is lent as a secret. The rest of the recipe holds none of it."""
    digest: str


def for_project(
    root: str,
    settings: Settings,
    extras: Collection[str],
    platform: str,
    volumes: Collection[str] = (),
) -> Recipe:
    """Return the recipe for the project's Dockerfile, or else for its requirements."""
    if os.path.isfile(os.path.join(root, "Dockerfile")):
        return _for_dockerfile(root, settings, extras, platform, volumes)
    return _for_environment(environment.for_project(root, settings, extras), settings, platform)


def _for_dockerfile(
    root: str, settings: Settings, extras: Collection[str], platform: str, volumes: Collection[str]
) -> Recipe:
    logins = environment.logins_of(settings)
    text = read_text(os.path.join(root, "Dockerfile"), errors="replace")
    text = re.sub(r"[ \t]+\n", "\n", text).rstrip()
    if "Dockerfile" not in map(os.path.normpath, settings.include):
        text = logins.take(text, "Dockerfile")
    given = of_project(root, settings, volumes, logins)
    names = {*given.names}
    own = of_roving({*extras, *_extras_copied(root, names)}, pinned=False)
    inputs = _inputs(root, text, names) if settings.ship else names - {"Dockerfile"}
    paths = {name: os.path.realpath(f"{root}/{name}") for name in inputs - given.rewritten.keys()}
    files = {
        name: user_files.digest(path).encode()
        for name, path in paths.items()
        if os.path.isfile(path)
    }
    files |= {name: rest.encode() for name, rest in given.rewritten.items() if name != "Dockerfile"}
    # An image that has an included credential must not be taken for one that has none.
    files["."] = repr(sorted(settings.include)).encode()
    pinned = names_pinned(root, names & {*_matches(root, _DEPENDENCY_FILES)}, text)
    pattern = f"^({'|'.join(sorted(pinned)).replace('-', '[-_.]')})=="
    text += "\n" + _step_that_adds(own, pattern)
    indexes = environment.indexes_of(settings, logins)
    text = dockerfile.lend(text, indexes, bool(logins.hosts))
    digest = _digest(text, platform, sorted(files.items()))
    return Recipe("the Dockerfile", text, given, {}, platform, logins, digest)


def _step_that_adds(own: list[str], pinned: str) -> str:
    """Write the step that adds Roving's needs to a Dockerfile, whose image may have a GPU's JAX."""
    for_cuda = [need for need in own if need.startswith(JAX_FOR_CUDA)]
    needs, choose = shlex.join(need for need in own if need not in for_cuda), ""
    if for_cuda:
        has_one = f"$pip list --format=freeze | grep -qiE '^{JAX_PLUGIN}'"
        needs, choose = f'{needs} "$@"', f"{has_one} || set -- {shlex.join(for_cuda)}; \\\n "
    return _ADD_ROVINGS_NEEDS.format(pinned=shlex.quote(pinned), choose=choose, needs=needs)


def for_roving(settings: Settings, extras: Collection[str], platform: str) -> Recipe:
    """Return the recipe of an image that has only what Roving itself needs."""
    return _for_environment(environment.for_roving(settings, extras), settings, platform)


def _for_environment(wanted: InstallPlan, settings: Settings, platform: str) -> Recipe:
    base = base_image(settings)
    # A job's user cannot write bytecode there, so each start would compile anew.
    install = f"UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 python3 -I {_SENT}/{INSTALLER} --image"
    if wanted.is_conda:
        install += f" {_CONDA_PREFIX}"
    lists = (data for name, data in wanted.files.items() if name.endswith(_LISTS))
    if any(map(credentials.has_token_in_path, lists)):
        # No netrc file can carry it, so the files that have it must be in no layer.
        steps = [f"FROM {base}", f"RUN --mount=type=bind,target={_SENT},rw {install}"]
    else:  # The image may become another's base, whose installer must not find these files.
        steps = [f"FROM {base}", f"COPY . {_SENT}/", f"RUN {install} && rm -r {_SENT}"]
    if wanted.is_conda:
        steps.append(f"ENV CONDA_PREFIX={_CONDA_PREFIX} PATH={_CONDA_PREFIX}/bin:$PATH")
    text = dockerfile.lend("\n".join(steps) + "\n", wanted.indexes, bool(wanted.logins.hosts))
    digest = _digest(text, platform, wanted.digest, wanted.files[INSTALLER])
    return Recipe(wanted.origin or base, text, None, wanted.files, platform, wanted.logins, digest)


def base_image(settings: Settings) -> str:
    return settings.base_image or "python:{}.{}-slim".format(*sys.version_info)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _inputs(root: str, text: str, names: set[str]) -> set[str]:
    """Return those of the context's files whose change calls for a new image, if code is shipped.

    They are the lists of packages, the ignore files, the data in all that a `COPY` names, and each
    file that a `RUN` names. Other code is left out, since a job runs the bundle's.
    """
    copied, words = set(dockerfile.copied(root, text)), dockerfile.words_run(text)
    data = (name for name in names if not name.endswith((".py", ".ipynb", "Dockerfile")))
    inputs = {name for name in data if not copied.isdisjoint([name, *folders_above(name)])}
    inputs.update(name for name in names if os.path.basename(name) in words)
    return inputs | (names & {*_matches(root, (*_DEPENDENCY_FILES, *_IGNORE_FILES))})


def _matches(root: str, patterns: Collection[str]) -> Iterator[str]:
    for pattern in patterns:
        yield from glob.glob(pattern, root_dir=root)
