"""Keeping credentials out of what is shipped: secret files, and the logins of package indexes.

A file is a credential by its name or by what it holds. To leave out code or data breaks a job, so
the content rules are narrow: they never judge source code or a large file, and they ask for a
secret's whole shape, not for a word such as "password".

A file that names packages may have a login in an address, as in
`https://user:password@host/simple`. A job or a build needs such a file, so it goes without its
logins. A build is lent them as a netrc file, which pip and uv read.
"""

import os
import re
from collections.abc import Mapping
from json import detect_encoding
from urllib.parse import quote, unquote

from roving._bundle import user_files
from roving._errors import UsageError

_ADDRESS = re.compile(r"""(?P<scheme>https?://)(?P<login>[^\s/"'?#]+)@(?P<host>[\w.-]+)""")
# As conda's channels, Cloudsmith and Gemfury have it. Sixty hexadecimal digits are PyPI's hash.
_TOKEN_IN_PATH = re.compile(
    rb"https?://[\w.:@/-]{1,200}?/(?:t/|(?![0-9a-f]{60}/)(?=(?:[a-z]*[A-Z\d]){3}))[\w-]{16,}/"
)
# Only where the address says that it is a token, since a guess could spoil a public one. Forty
# hexadecimal digits are a commit, and some public indexes have one for each.
_KNOWN_TOKEN = re.compile(
    r"""
    (https?://dl\.cloudsmith\.io)/(?!public/|basic/)[\w-]+(?=/)
    | (https?://(?:pypi|repo)\.fury\.io)/[\w-]{20,}(?=/(?!-/)[\w-])
    | (https?://[\w.:-]+)/t/(?:\w\w-)?[0-9a-f-]{32,}(?=/)
    | (https?://[\w.:/-]{1,200}?)/(?:t|token|auth|priv)/(?![0-9a-f]{40}/)(?=(?:[a-z_-]*[A-Z\d]){3})
      (?:[\w-]*[^\W_]{16}[\w-]*|[0-9a-f-]{36})(?=/)
    | (https?://[^\s"'#?]+\?(?:[^\s"'#]*&)?(?:\w+_)?token=)[\w.-]{16,}
    """,
    re.VERBOSE,
)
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
    may_have_login = "@" in text or bool(_KNOWN_TOKEN.search(text))
    return path.endswith((".txt", ".in")) and may_have_login and bool(_PIP_LINE.search(text))


def has_password(text: str) -> bool:
    """Whether an address has a password that is neither a variable nor an example."""
    return any(
        not (_is_placeholder(found) or _EXAMPLE.fullmatch(found["login"].partition(":")[2]))
        for found in _ADDRESS.finditer(text)
    )


def has_token_in_path(data: bytes) -> bool:
    """Whether an address has what looks like a token in its path or its query."""
    return bool(_TOKEN_IN_PATH.search(data) or _KNOWN_TOKEN.search(data.decode(errors="replace")))


def removed(text: str) -> str:
    """Return the text without its logins. One that only names variables is no secret, and stays."""
    text = _ADDRESS.sub(
        lambda found: found[0] if _is_placeholder(found) else found["scheme"] + found["host"], text
    )
    return _KNOWN_TOKEN.sub(r"\1\2\3\4\5", text)


def hidden(text: str) -> str:
    """Return the text with its logins masked, for showing."""
    text = _KNOWN_TOKEN.sub(r"\1\2\3\4\5/****", text)
    return _ADDRESS.sub(
        lambda found: found[0] if _is_placeholder(found) else found.expand(r"\1****@\3"), text
    )


def text_with_logins(path: str) -> str | None:
    """Return the text of a file that names packages, if it may have a login."""
    if not (path.endswith((".txt", ".in")) or _PACKAGE_FILES.fullmatch(os.path.basename(path))):
        return None
    if not os.path.isfile(path) or os.path.getsize(path) > 32 << 20:
        return None
    with user_files.opened(path) as file:
        data = file.read()
    if not any(sign in data for sign in (b"@", b"$", b"://", b":\0/\0/")):  # The last is UTF-16.
        return None
    text = data.decode(detect_encoding(data), "replace")
    is_candidate = any(each.search(text) for each in (_ADDRESS, _VARIABLE, _KNOWN_TOKEN))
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
    """Quote a word for a netrc file, but only if it must be: an old curl does not read quotes."""
    if re.fullmatch(r"""[^\s"'\\#]+""", word):
        return word
    return '"{}"'.format(re.sub(r'(["\\])', r"\\\1", word))


JOIN_SCRIPT = "# An invitation to join"
"""The first words of a join script, which `roving invite` calls an invitation."""
REASON = "may hold secrets"

_LARGEST = 64 << 10
_FOLDERS = re.compile(r"\.env(\..+)?|\.(ssh|aws|azure|kube|gnupg)")
_FILES = re.compile(
    r"""
    \.env(\..+|rc) | .*\.env | [._]netrc | \.git-credentials | \.pypirc | \.pgpass | \.s3cfg
    | \.dockercfg | \.databrickscfg | \.vault-token | kaggle\.json
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | (.*\.)?kubeconfig(\.ya?ml)?
    | \.?credentials | \.?(credentials|secrets)\.(json|toml|ya?ml|ini)
    | .*\.(p12|pfx|ppk|keytab|tfstate(\.backup)?)
    """,
    re.VERBOSE | re.IGNORECASE,
)
NAMES = f"(?xi) (?:{_FOLDERS.pattern})/? | (?:{_FILES.pattern})"
"""`by_name` as a pattern, for code that cannot import this. A folder's name ends with a slash."""
_CODE = {
    ".py", ".pyi", ".pyx", ".ipynb", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".rs", ".go",
    ".java", ".js", ".ts", ".jl", ".r", ".lua", ".sh", ".bash", ".sbatch", ".slurm",
}  # fmt: skip
_SHELL = {".sh", ".bash"}
# Collected text may quote anything.
_TEXTS = {".csv", ".tsv", ".jsonl", ".ndjson", ".md", ".rst", ".html", ".xml"}

# Each pattern begins with plain text, which `re` finds far sooner than one of many alternatives.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]|[\w-]+: .*\n)+[A-Za-z0-9+/]{40}",
        r"AGE-SECRET-KEY-1[A-Z0-9]{50}",
        r"""client-key-data"?: *["']?[A-Za-z0-9+/]{20}""",
        r"""aws_secret_access_key["']? *[=:] *["']?[A-Za-z0-9+/]{40}""",
        r'"SecretAccessKey": *"[A-Za-z0-9+/]{40}',
        r'"(?:refresh_token|client_secret|clientSecret)": *"[\w./~+-]{20}',
        r'"auths": *\{[\s\S]{0,500}?"(?:auth|identitytoken)": *"[\w+/]{8}',
        r"_authToken *= *[\w-]{16}",
        r"""\[http-basic[^\n]*\n[^[]{0,500}?password *= *["'][^"']""",
        r"AccountKey=[A-Za-z0-9+/]{80}",
        r"gh[pousr]_[A-Za-z0-9]{36}\b",
        r"github_pat_\w{60}",
        r"glpat-[\w-]{20}",
        r"hf_[A-Za-z]{34}\b",
        r"pypi-AgE[\w-]{50}",
        r"sk-(?:ant|proj)-[\w-]{40}",
        r"xox[bp]-\d{8,}-[\w-]{20}",
    )
]
CONTENTS = [secret.pattern for secret in _SECRETS]
"""What keys and tokens look like, for code that cannot import this."""
_AWS_TABLE = re.compile(r".*Access key ID,Secret access key")
_CLUSTER_LOGIN = re.compile(r"""\b(?:token|password)"?: *["']?[\w.+/-]{6}""")
_ASSIGNMENT = re.compile(r"(?:export +)?([A-Z][A-Z0-9_]*)=(\"[^\"]*\"|'[^']*'|\S*)(?: +#.*)?")
_SECRET_VARIABLE = re.compile(r"(?:.*_)?(?:PASSWORD|SECRET|TOKEN|(?:API|ACCESS|SECRET)_KEY)")
_SECRET_VALUE = re.compile(r"""["']?[^\s$<\[`"'/]\S{7}""")


def holds(path: str, parts: list[str]) -> bool:
    """Whether a path is a credential, or lies in a folder of them. `parts` name it from the top."""
    is_file = os.path.isfile(path)
    return (
        any(by_name(folder, True) for folder in parts[:-1])
        or by_name(parts[-1], not is_file)
        or (is_file and by_content(path))
    )


def by_name(name: str, is_folder: bool) -> bool:
    """Whether a name is a credential's. A folder must be hidden: `credentials/` may be code."""
    return bool(_FOLDERS.fullmatch(name) or (not is_folder and _FILES.fullmatch(name)))


def by_content(path: str) -> bool:
    """Whether a regular file is a join script, a key, or settings with a secret in them."""
    suffix, status = os.path.splitext(path)[1].lower(), os.stat(path)
    if not status.st_mode & 0o077 and _head(path, len(JOIN_SCRIPT)) == JOIN_SCRIPT.encode():
        return True
    if status.st_size > _LARGEST or suffix in _CODE - _SHELL:
        return False
    data = _head(path, _LARGEST)
    text = data.decode(detect_encoding(data), "replace")
    if "\0" in text:
        return False
    if suffix in _TEXTS:
        return bool(_AWS_TABLE.match(text))
    if _only_sets_a_secret(text):
        return True
    if suffix in _SHELL or text.startswith("#!"):
        return False
    if names_packages(path, text):  # It is needed, and goes without its logins.
        text = removed(text)
    return (
        any(secret.search(text) for secret in _SECRETS)
        or has_password(text)
        or ("clusters" in text and "contexts" in text and bool(_CLUSTER_LOGIN.search(text)))
    )


def _only_sets_a_secret(text: str) -> bool:
    """Whether this is a `.env` file under another name."""
    has_secret = False
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith("#"):
            continue
        if not (found := _ASSIGNMENT.fullmatch(line)):
            return False
        is_named = _SECRET_VARIABLE.fullmatch(found[1]) and _SECRET_VALUE.match(found[2])
        has_secret = has_secret or bool(is_named) or has_password(found[2])
    return has_secret


def _head(path: str, size: int) -> bytes:
    with user_files.opened(path) as file:
        return file.read(size)
