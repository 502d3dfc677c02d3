"""Which files are credentials, by their name or by what they hold.

To leave out code or data breaks a job, so the content rules are narrow: they never judge source
code or a large file, and they ask for a secret's whole shape, not for a word such as "password".
"""

import os
import re
from json import detect_encoding

from roving._shipping import logins

INVITATION = "# An invitation to join"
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
    """A folder counts only if it is hidden: `credentials/` may well be a package."""
    return bool(_FOLDERS.fullmatch(name) or (not is_folder and _FILES.fullmatch(name)))


def by_content(path: str) -> bool:
    """Whether a regular file is an invitation, a key, or settings with a secret in them."""
    suffix, status = os.path.splitext(path)[1].lower(), os.stat(path)
    if not status.st_mode & 0o077 and _head(path, len(INVITATION)) == INVITATION.encode():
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
    if logins.names_packages(path, text):  # It is needed, and goes without its logins.
        text = logins.removed(text)
    return (
        any(secret.search(text) for secret in _SECRETS)
        or logins.has_password(text)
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
        has_secret = has_secret or bool(is_named) or logins.has_password(found[2])
    return has_secret


def _head(path: str, size: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)
