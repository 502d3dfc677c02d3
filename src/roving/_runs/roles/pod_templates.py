"""Pod templates that are laid over one another before any is laid over Roving's own pod."""

from typing import Any

from roving._errors import UsageError
from roving._runs.roles.fields import Field

_REMOVED = object()


def layered(field: Field, *templates: Any) -> dict[str, Any]:
    """Each is a table or a file's path, and the last wins."""
    from roving._backends.kubernetes import overlay

    merged: Any = {}
    try:
        for template in templates:
            # A null must outlast this merge, to remove its key in the last one.
            merged = overlay.merge(merged, _swapped(overlay.read(template), None, _REMOVED))
    except UsageError as error:
        field.wrong(f"cannot be used: {error}")
    return dict(_swapped(merged, _REMOVED, None))


def _swapped(value: Any, old: object, new: object) -> Any:
    if isinstance(value, dict):
        return {key: _swapped(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_swapped(inner, old, new) for inner in value]
    return new if value is old else value
