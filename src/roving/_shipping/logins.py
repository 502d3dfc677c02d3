"""The logins in package indexes' addresses, as in `https://user:password@host/simple`.

A file that names packages is needed by a job or a build, so it cannot be left out as a credential
is. It goes without its logins, and a build is lent them as a netrc file, which pip and uv read.
"""

import os
import re
from collections.abc import Mapping
from json import detect_encoding
from urllib.parse import quote, unquote

from roving._errors import UsageError

_ADDRESS = re.compile(r"""(?P<scheme>https?://)(?P<login>[^\s/"'?#]+)@(?P<host>[\w.-]+)""")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_EXAMPLE = re.compile(r"pass(word)?|pwd|x*|\*+", re.IGNORECASE)
_PACKAGE_FILES = re.compile(
    r"""
    .*(requirements|constraints).*\.(txt|in) | (pyproject|uv|poetry|pdm|pixi|roving)\.toml
    | pylock.*\.toml | .*\.lock | Pipfile | setup\.(cfg|py) | tox\.ini | pip\.(conf|ini)
    | \.?condarc | environment.*\.ya?ml | (.*\.)?Dockerfile(\..*)? | \.gitmodules
    """,
    re.VERBOSE,
)
_PIP_LINE = re.compile(
    r"(?m)^\s*(?:-[ifer]\b|--(?:extra-)?index-url|--find-links|git\+http|\S+ ?@ ?(?:git\+)?http)"
)


def names_packages(path: str, text: str) -> bool:
    """Whether a file says what to install. `-r` can give a requirements file any name."""
    if _PACKAGE_FILES.fullmatch(os.path.basename(path)):
        return True
    return path.endswith((".txt", ".in")) and "@" in text and bool(_PIP_LINE.search(text))


def has_password(text: str) -> bool:
    """Whether an address has a password that is neither a variable nor an example."""
    return any(
        not (_is_placeholder(found) or _EXAMPLE.fullmatch(found["login"].partition(":")[2]))
        for found in _ADDRESS.finditer(text)
    )


def removed(text: str) -> str:
    """The text without its logins. One that only names variables is no secret, and stays."""
    return _ADDRESS.sub(
        lambda found: found[0] if _is_placeholder(found) else found["scheme"] + found["host"], text
    )


def hidden(text: str) -> str:
    """The text as it may be shown."""
    return _ADDRESS.sub(
        lambda found: found[0] if _is_placeholder(found) else found.expand(r"\1****@\3"), text
    )


def text_with_logins(path: str) -> str | None:
    """The text of a file that names packages, if it has a login or a variable that may be one."""
    if not (path.endswith((".txt", ".in")) or _PACKAGE_FILES.fullmatch(os.path.basename(path))):
        return None
    if not os.path.isfile(path) or os.path.getsize(path) > 32 << 20:
        return None
    with open(path, "rb") as file:
        data = file.read()
    if b"@" not in data and b"$" not in data:
        return None
    text = data.decode(detect_encoding(data), "replace")
    is_candidate = _ADDRESS.search(text) or _VARIABLE.search(text)
    return text if is_candidate and names_packages(path, text) else None


class Logins:
    """The logins that one build is lent, by host."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.hosts: dict[str, tuple[str, str]] = {}
        self._variables = variables

    def take(self, text: str, path: str = "") -> str:
        """Keep the logins of a text, and return the rest.

        `${NAME}` is read as pip reads it, but for a Dockerfile's, which is the build's own.
        """
        if "Dockerfile" not in os.path.basename(path):
            text = _VARIABLE.sub(self._whole_address, text)
            text = _ADDRESS.sub(self._expand, text)
        return _ADDRESS.sub(self._keep, text)

    def take_variables(self, host: str, prefix: str) -> None:
        """Keep the login in `PREFIX_USERNAME` and `PREFIX_PASSWORD`, if they are set."""
        if password := self._variables.get(f"{prefix}_PASSWORD"):
            user = self._variables.get(f"{prefix}_USERNAME") or "__token__"
            self.hosts.setdefault(host, (user, password))

    def as_netrc(self) -> str:
        return "".join(
            f"machine {host} login {_quoted(user)} password {_quoted(password)}\n"
            for host, (user, password) in self.hosts.items()
        )

    def _whole_address(self, variable: re.Match[str]) -> str:
        # Any other value may be a secret too, and would be written into a layer.
        value = self._variables.get(variable[1], "")
        return value if _ADDRESS.match(value) else variable[0]

    def _expand(self, address: re.Match[str]) -> str:
        if not all(name in self._variables for name in _VARIABLE.findall(address["login"])):
            return address[0]  # The Dockerfile may set it.
        return _VARIABLE.sub(lambda v: quote(self._variables[v[1]], safe="%:"), address[0])

    def _keep(self, address: re.Match[str]) -> str:
        if _is_placeholder(address):
            return address[0]
        user, _, password = address["login"].partition(":")
        host, login = address["host"].lower(), (unquote(user), unquote(password))
        if self.hosts.setdefault(host, login) != login:
            raise UsageError(
                f"The project has two logins for {host}, and a build can be lent only one for "
                "each host. Use one that may read all of its packages, or give --image."
            )
        return address["scheme"] + address["host"]


def _is_placeholder(address: re.Match[str]) -> bool:
    user, _, password = address["login"].partition(":")
    return bool(re.match(r"\$\{|\$[A-Z_]+$|[<{]|%\(", password or user))


def _quoted(word: str) -> str:
    """Quotes are used only where they must be, since an old curl does not read them."""
    if re.fullmatch(r"""[^\s"'\\#]+""", word):
        return word
    return '"{}"'.format(re.sub(r'(["\\])', r"\\\1", word))
