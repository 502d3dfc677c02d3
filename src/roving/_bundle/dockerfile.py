"""Reading what a Dockerfile copies and runs, and lending its steps a secret."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping

SECRET = "roving-netrc"
_NETRC = f"/run/secrets/{SECRET}"
# Git reads only the one at home. NETRC leads pip and uv to the other, whoever the user is.
_MOUNTS = (
    f"--mount=type=secret,id={SECRET},target={_NETRC},mode=0444 "
    f"--mount=type=secret,id={SECRET},target=/root/.netrc"
)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)""")


def copied(root: str, text: str, everything: bool = True) -> Iterator[str]:
    """Yield the paths that a `COPY` or an `ADD` names. A bare `*` counts only for `everything`."""
    for instruction in _instructions(text):
        if not re.match(r"(?i)\s*(COPY|ADD)\s", instruction) or "--from=" in instruction:
            continue
        for source in re.findall(r'[^\s,"[\]\\]+', instruction)[1:-1]:
            source = os.path.normpath(source.lstrip("/"))
            if (everything or source != "*") and source.split("/")[0] not in (".", ".."):
                yield from glob.glob(source, root_dir=root)


def words_run(text: str) -> set[str]:
    """Return the words of each `RUN`. A path is split at its slashes."""
    steps = (each for each in _instructions(text) if re.match(r"(?i)\s*RUN\s", each))
    return {word for step in steps for word in re.findall(r"[\w.+-]+", step)}


def lend(text: str, arguments: Mapping[str, str], has_netrc: bool) -> str:
    """Give each `RUN` these variables and the netrc file, neither of which stays in the image."""
    arguments = {"NETRC": _NETRC, **arguments} if has_netrc else arguments
    run = rf"\g<0> {_MOUNTS} " if has_netrc else r"\g<0>"
    declarations = "".join(f"ARG {key}={shlex.quote(value)}\n" for key, value in arguments.items())
    return "".join(
        f"{instruction}{declarations}"
        if re.match(r"(?i)\s*FROM\s", instruction)
        else re.sub(r"(?i)^\s*RUN(?=[\s\\])", run, instruction)
        for instruction in _instructions(text)
    )


def _instructions(text: str) -> Iterator[str]:
    """Yield each instruction with the lines that continue it, and each comment between them."""
    lines = iter(text.splitlines(keepends=True))
    for instruction in lines:
        if not _is_blank(instruction):
            is_continued = instruction.rstrip().endswith("\\")
            while is_continued and (line := next(lines, "")):
                instruction += line
                is_continued = _is_blank(line) or line.rstrip().endswith("\\")
            for end in _HERE_DOCUMENT.findall(instruction):
                if not re.search(rf"(?m)^\s*{end}\s*$", text):
                    continue  # It was a shift, or quoted text.
                for line in lines:
                    instruction += line
                    if line.strip() == end:
                        break
        yield instruction


def _is_blank(line: str) -> bool:
    return line.strip()[:1] in ("", "#")
