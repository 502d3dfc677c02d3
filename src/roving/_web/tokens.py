"""The token that a server asks of its clients."""

import hashlib
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from roving._errors import RovingError, UsageError
from roving._variables import home

VARIABLE = "ROVING_TOKEN"
DASHBOARD_VARIABLE = "ROVING_DASHBOARD_TOKEN"
"""Apart from the policy server's, whose clients must not be able to start programs."""


class Token(NamedTuple):
    """A server's token, and where it came from."""

    value: str
    file: Path | None
    """The file that keeps the token, if Roving made it."""


def given_token(token: str | None = None, variable: str = VARIABLE) -> str | None:
    """Return `token`, or else the value of `variable`, or None if that is empty."""
    token = str(os.environ.get(variable, "") if token is None else token).strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise UsageError(
            f"The token has a character that an HTTP header cannot carry. Set {variable} to "
            "letters, digits and punctuation in ASCII."
        )
    return token or None


def token_for(run: str | os.PathLike[str], variable: str = VARIABLE) -> Token:
    """Return the user's token, or else one that is made for this run and kept across restarts.

    It is not kept in the run folder, which is fetched, mirrored and shared.
    """
    if given := given_token(variable=variable):
        return Token(given, None)
    name = hashlib.sha256(os.fsencode(os.path.realpath(run))).hexdigest()[:16]
    file = Path(home(), "tokens", name)
    with suppress(OSError, UnicodeError):
        if kept := file.read_text("ascii").strip():
            return Token(kept, file)
    made = secrets.token_hex(24)
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as private:
            private.write(f"{made}\n")
        os.replace(private.name, file)
    except OSError as error:
        raise RovingError(
            f"Cannot keep a token in {file.parent}: {error.strerror}. Set {variable} to one of "
            "your own, or ROVING_HOME to a folder that can be written."
        ) from None
    return Token(made, file)
