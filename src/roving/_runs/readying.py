"""`roving up` and `roving down`; and the same `down` from a run's keeper, as the run ends."""

import json
import sys

from roving import _backends
from roving._backends.base import Backend
from roving._errors import RovingError, UsageError
from roving._runs import lookup
from roving._settings.sources import restore


def up(target: str, options: dict[str, str]) -> None:
    backend = _backend(target, options, "up")
    backend.launcher().up()
    backend.prepare(())


def down(target: str, options: dict[str, str]) -> list[str]:
    return _backend(target, options, "down").launcher().down()


def _backend(target: str, options: dict[str, str], verb: str) -> Backend:
    backend = _backends.create(*lookup.settings_of(target, options))
    if reason := backend.launcher().refuses.get(verb):
        raise UsageError(f"There is nothing for `{verb}` to do on {target}: {reason}.")
    return backend


def main(settings: str) -> None:
    try:
        _backends.create(restore(json.loads(settings), _backends.option_types)).launcher().down()
    except RovingError as error:
        sys.exit(f"--down is not complete. {error}")


if __name__ == "__main__":
    main(sys.argv[1])
