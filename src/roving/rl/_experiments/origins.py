"""Where each key was written, for errors to say."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches

from roving._errors import UsageError, unknown
from roving._settings.documents import Document


@dataclass(frozen=True)
class Origins:
    document: Document
    file_keys: list[str]
    flags: set[str]
    typed: dict[str, str] = field(default_factory=dict)
    """What `--set` has changed: each key in full, and as it was typed."""
    translated: dict[str, str] = field(default_factory=dict)
    """Roving's keys, and the file's own key for each."""

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise self.blame(key, error) from None

    def blame(self, key: str, error: UsageError) -> UsageError:
        if key in self.flags:
            return error
        if key in self.typed and f"setting {key!r}" in str(error):
            # Roving's settings were searched for a near one, and the file's keys were not.
            names = [each.rpartition(".")[2] for each in self.file_keys]
            if key in names and (in_full := self.file_keys[names.index(key)]) != key:
                return UsageError(f"Unknown key {key!r}. Did you mean {in_full!r}?")
            if get_close_matches(key, names, cutoff=0.8):
                return unknown("key", key, names)
        own = key if key in self.typed else self.translated.get(key, key)
        if own in self.typed:
            return UsageError(f"--set {self.typed[own]}: {error}")
        place = self.document.place_of(own.split("."))
        if within := [typed for full, typed in self.typed.items() if full.startswith(f"{own}.")]:
            place += f", with --set {', '.join(within)}"
        return UsageError(f"{place}{f' ({own})' * (own not in str(error))}: {error}")
