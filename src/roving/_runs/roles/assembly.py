"""The rules of a group, whichever kind of file its roles came from."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, get_args

from msgspec.structs import replace

from roving._runs.roles.fields import Field, nearest
from roving._runs.roles.group import CHIEFS, MOST_REPLICAS, SERVERS, Group, Restart, Role
from roving._runs.roles.target import Target
from roving._settings import Rule

DEFAULT_RESTARTS = 3
Whole = Annotated[int, Rule("a whole number, 0 or more", above=-1)]

_HELPERS = SERVERS, "evaluator"


class Draft(NamedTuple):
    role: Role
    field: Field
    restart: Restart | None
    """None if the role leaves it to the group."""


def replicas_of(role: Field) -> int:
    count: int | None = (field := role["replicas"]).setting(Whole)
    if count and count > MOST_REPLICAS:
        field.must_be(f"at most {MOST_REPLICAS}")
    elif count and count > 1 and role.key.lower() in CHIEFS:
        field.must_be("1, since a group has one chief", "Make the others workers.")
    return 1 if count is None or field.is_wrong else count


def restart_of(field: Field | None) -> Restart | None:
    if not field:
        return None
    rules: dict[str, Restart] = {rule.replace("-", ""): rule for rule in get_args(Restart)}
    if rule := rules.get(re.sub("[-_ ]", "", field.text().lower())):
        return rule
    field.choice(get_args(Restart))
    return None


def assemble(
    drafts: list[Draft], roles: Field, rules: Mapping[str, Field], target: Target
) -> Group:
    """`rules` may have `restart`, `restarts` and `succeeds_with`."""
    _check_names(drafts)
    kept = sorted((draft for draft in drafts if draft.role.replicas), key=_rank)
    total = sum(draft.role.replicas for draft in kept)
    if not total:
        roles.wrong("has nothing to run. It needs a role with 1 replica or more.")
    elif total > MOST_REPLICAS:
        roles.wrong(f"has {total} replicas in all, but a group has at most {MOST_REPLICAS}.")
    limit = rules["restarts"].setting(Whole) if "restarts" in rules else None
    rule = restart_of(rules.get("restart")) or ("on-failure" if limit else "never")
    ranked = [_completed(draft, rule, target) for draft in kept]
    if all(role.restart == "never" for role in ranked):
        if limit:
            rules["restarts"].note("has no effect, since no role's rule lets it restart.")
        limit = 0
    deciders = _deciders(ranked, rules.get("succeeds_with"), roles) if not roles.is_wrong else []
    return Group(ranked, deciders, DEFAULT_RESTARTS if limit is None else limit)


def _rank(draft: Draft) -> int:
    return (draft.role.name in _HELPERS) - (draft.role.name in CHIEFS)


def _check_names(drafts: list[Draft]) -> None:
    seen: dict[str, Field] = {}
    for role, field, _ in drafts:
        is_chief = role.name in CHIEFS and role.replicas
        if (first := seen.setdefault(CHIEFS[0] if is_chief else role.name, field)) is not field:
            what = "chief" if is_chief else "role of this name"
            field.wrong(f"is a second {what}, after {first.key}. Keep one, or rename it.")


def _completed(draft: Draft, rule: Restart, target: Target) -> Role:
    role = draft.role
    needs: dict[str, Any] = {
        key: target.default(key) for key in ("cpu", "gpu", "memory") if getattr(role, key) is None
    }
    given = target.given_variables
    env = {key: value for key, value in role.env.items() if key not in given}
    return replace(role, restart=draft.restart or rule, env=env, **needs)


def _deciders(ranked: list[Role], stated: Field | None, roles: Field) -> list[str]:
    if not stated:
        if ranked[0].name in CHIEFS:
            return ranked[0].replica_names
        names = [name for r in ranked if r.name not in _HELPERS for name in r.replica_names]
        if not names:
            roles.wrong("has only roles that wait for others, so it would never end. Add a worker.")
        return names
    known = {name: [name] for role in ranked for name in role.replica_names}
    known |= {role.name: role.replica_names for role in ranked}
    names = []
    for item in stated.items() if isinstance(stated.value, list | tuple) else [stated]:
        if (name := item.text().lower()) not in known:
            item.must_be("a role or a replica that runs", nearest(name, known))
        names += known.get(name, [])
    if not stated.value:
        stated.must_be("a role, a replica, or a list of them")
    return list(dict.fromkeys(names))
