"""Read a roles file or a Kubeflow manifest into a group, and report all its mistakes at once."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from roving import _init
from roving._config.documents import MOST_MEGABYTES, Document, kind_of
from roving._config.files import read_standard_input, read_text
from roving._errors import UsageError
from roving._groups import kubeflow, manifest, roles_file, trainjob
from roving._groups.fields import Diagnostics, FileField
from roving._groups.spec import Group

_ADVICE = "It needs `roles`, or to be a TFJob, a PyTorchJob or a TrainJob."
_KINDS = *kubeflow.KINDS, trainjob.KIND


class GroupFile(NamedTuple):
    """What a file describes, for the target that it is to run on."""

    group: Group
    options: dict[str, Any]
    """The run's launch options, including `on`. The caller's override the file's."""
    notices: list[str]
    """A sentence, with its place, for each thing that this target does not honour."""


def read(source: str | os.PathLike[str] | Mapping[str, Any], given: Mapping[str, Any]) -> GroupFile:
    """Read a group from a path, from "-" for standard input, or from the table that a file holds.

    `given` has the caller's launch options. Raises a `UsageError` that lists every mistake.
    """
    diagnostics = Diagnostics()
    if isinstance(source, Mapping):
        parts = [FileField(source, diagnostics)]
    elif isinstance(source, str | os.PathLike):
        parts = _parts(_document(os.fspath(source)), diagnostics)
    else:
        raise UsageError(f"{source!r} is neither a file's path nor a table. {_ADVICE}")
    stated = {
        key: value for key, value in _init.translate(given).items() if value not in (None, [])
    }
    origin = "In the options" if parts[0].document else ""
    options = roles_file.fields_by_key(FileField(stated, diagnostics, origin=origin))
    job, runtime = _the_job(parts)
    if job is None:
        diagnostics.conclude()
        raise UsageError(f"{parts[0].place}there is no job to run. {_ADVICE}")
    if job["kind"].value == trainjob.KIND:
        group, target = trainjob.read_manifest(job, runtime, options)
    elif job["kind"]:
        group, target = kubeflow.read_manifest(job, options)
    else:
        group, target = roles_file.read_roles(job, options)
    roles_file.known_fields(options, [*target.types, *roles_file.GROUP_KEYS])
    target.note_unused_defaults()
    return GroupFile(group, target.options, diagnostics.conclude())


def _document(path: str) -> Document:
    if path == "-":
        path, text = "standard input", read_standard_input(MOST_MEGABYTES)
    else:
        text = read_text(path, MOST_MEGABYTES)
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. {_ADVICE}")
    return Document(path, text, kind_of(path, text) or "YAML", holds_several=True)


def _parts(document: Document, diagnostics: Diagnostics) -> list[FileField]:
    try:
        content = document.parse() if document.text.strip() else []
    except UsageError:
        placeholders = document.kind != "TOML" and manifest.placeholders_in(document.text)
        if not placeholders:
            raise
        lines = (f"{document.path}, line {line}: {found[:80]}" for line, found in placeholders)
        heading = f"{document.path} is still a template. {manifest.PLACEHOLDER_ADVICE}"
        raise UsageError("\n  ".join([heading, *lines])) from None
    if parts := [part for part in FileField(content, diagnostics, document).items() if part]:
        return parts
    raise UsageError(f"{document.path} is empty. {_ADVICE}")


def _the_job(parts: list[FileField]) -> tuple[FileField | None, FileField | None]:
    """Find the one job in a file, and the runtime that it refers to, if that is there too.

    The file may hold other objects, or a list from `kubectl get`.
    """
    objects = [
        each
        for part in parts
        for each in (part["items"].items() if str(part["kind"].value).endswith("List") else [part])
    ]
    jobs = [each for each in objects if _is_job(each)]
    for second in jobs[1:]:
        (second["kind"] or second).wrong("begins a second job. Keep one job in a file.")
    runtime = trainjob.runtime_of(jobs[0], objects) if jobs else None
    for other in (each for each in objects if not _is_job(each) and each is not runtime):
        kind, name = other["kind"], other["metadata"]["name"].text()
        if not isinstance(other.value, Mapping):
            other.must_be("a table of TOML, YAML or JSON", _ADVICE)
        elif jobs and kind:
            what = f"{kind.text()} {name}".strip()
            kind.note(f"is {what}, which is not applied. If it is needed, use `kubectl apply`.")
        elif kind.value in trainjob.RUNTIMES:
            if all(each["kind"].value in trainjob.RUNTIMES for each in objects):
                kind.wrong(f"is {kind.value}, which runs nothing by itself. Add its TrainJob.")
        elif "kubeflow" in other["apiVersion"].text().lower() or len(objects) == 1 or not kind:
            kind.choice(_KINDS)
            kind.must_be("TFJob, PyTorchJob or TrainJob")
    return next(iter(jobs), None), runtime


def _is_job(part: FileField) -> bool:
    is_manifest = any(part[key] for key in ("apiVersion", "kind", "spec"))
    is_roles_file = isinstance(part.value, Mapping) and not is_manifest
    return is_roles_file or part["kind"].text() in _KINDS
