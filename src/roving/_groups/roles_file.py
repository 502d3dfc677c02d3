"""Read Roving's own file of roles: launch options at the top level, and a table of `roles`."""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from roving._config import Settings
from roving._config.schema import Switch
from roving._errors import UsageError
from roving._groups import pod_fields
from roving._groups.fields import FileField
from roving._groups.spec import CHIEFS, Group, Role
from roving._groups.target import OF_A_ROLE, Draft, Target, assemble, replicas_of, restart_of

GROUP_KEYS = "on", "command", "restart", "restarts", "succeeds_with"
"""The keys, besides settings, that a file's top level or the caller can give."""

_ROLE_KEYS = *OF_A_ROLE, "replicas", "command", "restart", "env", "workdir", "side"
_LONGEST_NAME = 30
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def fields_by_key(table: FileField) -> dict[str, FileField]:
    """Return a table's fields under the usual spelling of each key.

    A key that begins with `x-` or `.` only holds a YAML anchor, and is left out.
    """
    fields: dict[str, FileField] = {}
    own = table.table()
    settings = own.pop("option").table() if "option" in own else {}
    for spelled, field in (*own.items(), *settings.items()):
        key = spelled.replace("-", "_")
        key = "restarts" if key == "max_restarts" else key
        is_for_anchors = spelled.startswith(("x-", "."))
        if not is_for_anchors and (first := fields.setdefault(key, field)) is not field:
            field.wrong(f"means the same as {first.key}. Keep one.")
    return fields


def known_fields(fields: Mapping[str, FileField], known: Collection[str]) -> dict[str, FileField]:
    """Return the fields that are known and have a value. Any unknown one is a mistake."""
    for key, field in fields.items():
        if key not in known:
            field.is_not_among(known)
    return {key: field for key, field in fields.items() if key in known and field}


def read_roles(root: FileField, given: Mapping[str, FileField]) -> tuple[Group, Target]:
    """Read a roles file, with the caller's options `given` overriding its top level."""
    top = fields_by_key(root)
    target = Target({key: field for key, field in top.items() if field}, given)
    for key in top.keys() & {"replicas", "workdir", "side"}:
        top.pop(key).wrong("is a role's own. Move it into one, under `roles`.")
    top = known_fields(top, [*target.types, *GROUP_KEYS, "roles"])
    if "pod_template" in target.options:
        _pod_template({**top, **given}["pod_template"], target.options["pod_template"], "")
    commands = [command_of(layer["command"]) for layer in (top, given) if "command" in layer]
    roles = root["roles"]
    if not isinstance(roles.value, Mapping):
        roles.must_be("a table of roles by name", "Write, say, roles: {worker: {replicas: 2}}.")
    drafts = [_draft(role, commands[-1:], target) for role in roles.table().values()]
    return assemble(drafts, roles, {**top, **given}, target), target


def command_of(field: FileField) -> list[str]:
    """Return the words of a command, which may be written as a list or as one line."""
    if isinstance(field.value, list | tuple):
        words = [word.text() for word in field.items()]
        check_program(field, words)
    elif isinstance(field.value, Mapping):
        words = []
    else:
        words = _split(field)
    if not words:
        field.must_be("a command, as a list of words or as one line")
    return words


def check_program(field: FileField, words: list[str]) -> None:
    """Record a mistake if a command's first item seems to hold several words."""
    if words and re.match(r"[\w.-]+ ", words[0]):
        field.wrong(f"would look for a program named {words[0][:80]!r}. Make each word an item.")


def _split(field: FileField) -> list[str]:
    """Split a line into words. Shell syntax is a mistake, since no shell will read it."""
    line = re.sub(r"\\[ \t]*\n", "", field.text()).strip()
    try:
        words = shlex.split(line)
    except ValueError as error:
        field.wrong(f"cannot be split into words: {str(error).lower()}. Write it as a list.")
        return []
    unquoted = re.sub(_QUOTED, "", line)
    if sign := re.search(
        r"[|&;<>`\n]+|\$[{(]?\w+[})]?|^\w+=|[\u2018\u2019\u201c\u201d\xa0]", unquoted
    ):
        advice = 'Write ["sh", "-c", "..."] for a shell to read it, or put it in quotes'
        advice = advice if sign[0].isascii() else "Type it again as plain text"
        field.wrong(f"has {sign[0]!r}, which the program would get as it is. {advice}.")
    return words


def _draft(field: FileField, default_command: list[list[str]], target: Target) -> Draft:
    name = _name_of(field)
    if field and not isinstance(field.value, Mapping):
        field.must_be("a table", "Write, say, {replicas: 2}.")
    own = fields_by_key(field)
    for key in own.keys() & {*target.types, *GROUP_KEYS} - {*_ROLE_KEYS, *target.role_keys}:
        own.pop(key).wrong("is the whole group's, and not a role's. Move it to the top level.")
    own = known_fields(own, [*_ROLE_KEYS, *target.role_keys])
    values = {
        key: value
        for key in own
        if key in (*OF_A_ROLE, *target.role_keys)
        and (value := target.setting_of_role(key, own[key])) is not None
    }
    needs = {key: values.pop(key, None) for key in ("cpu", "gpu", "memory")}
    replicas, workdir = replicas_of(field), field["workdir"].text()
    image = values.pop("image", "") or target.default("image") or ""
    if "command" in own:
        command = command_of(own["command"])
    elif default_command or not replicas:
        target.default("command")
        command = next(iter(default_command), [])
    else:
        program, arguments, folder = target.entrypoint_of(image, field)
        command, workdir = program + arguments, workdir or folder
    if "volume" in values and not (target.backend.has_images or image):
        target.cannot_honour(own["volume"], "nothing is mounted outside an image")
        del values["volume"]
    if "pod_template" in values:
        beneath = target.own_setting("pod_template")
        values["pod_template"] = _pod_template(own["pod_template"], values["pod_template"], beneath)
    if (side := field["side"].setting(Switch)) and name in CHIEFS:
        field["side"].wrong("is true, but a chief has rank 0. Take it out, or rename the role.")
    role = Role(
        name,
        command,
        replicas,
        **needs,
        env=_variables(field["env"], target),
        image=image,
        workdir=workdir,
        settings=values,
        side=side,
    )
    return Draft(role, field, restart_of(own.get("restart")))


def _name_of(role: FileField) -> str:
    """Return a role's name, which must not end in a number as a replica's name does."""
    name = role.key.lower()
    if not re.fullmatch(rf"[a-z][a-z0-9_-]{{0,{_LONGEST_NAME - 1}}}", name) or re.search(
        r"(-\d*|_)$", name
    ):
        word = "".join(re.findall("[a-z0-9]", name)).lstrip("0123456789")[:_LONGEST_NAME]
        role.wrong(
            f"cannot name a role: use up to {_LONGEST_NAME} letters, digits, '-' and '_', with a "
            f"letter first and no -NUMBER last, as in {word or 'worker'!r}."
        )
    return name


def _variables(field: FileField, target: Target) -> dict[str, str]:
    try:
        variables = Settings(env=field.setting(target.types["env"]) or ()).variables()
    except UsageError as error:
        field.wrong(f"lacks a value: {error}")
        return {}
    return {key: value for key, value in variables.items() if target.may_set(key, field)}


def _pod_template(field: FileField, own: Any, beneath: Any) -> dict[str, Any]:
    if isinstance(field.value, Mapping):
        pod_fields.conform(field, {**pod_fields.TEMPLATE, "apiVersion": str, "kind": str})
    return pod_fields.layered(field, beneath, own)
