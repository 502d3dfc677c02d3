"""The setting `policies`, which says what plays each agent, and all that is refused in it.

A key is an agent's name or a pattern of names. A value is a name for a policy to learn, `run:RUN`
or a `Policy` for a frozen one, a function or its `module:name` for a scripted one, or `random`.
"""

import hashlib
import re
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from roving import UsageError
from roving.rl._envs.agents import Agents
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import Masked, plain_actions, plain_observations
from roving.rl._policy.team import RANDOM, Member, Script, Team, member_for
from roving.rl._policy_files import load_saved
from roving.rl._settings import FROZEN
from roving.rl._training.functions import label_of
from roving.settings import SettingError

KEY = "policies"
SHARED = "shared"
"""The name of the one policy that a run has by default."""

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


class PolicyMap(NamedTuple):
    """What plays each agent."""

    policies: tuple[str, ...]
    """The name of each agent's policy."""
    learnt: tuple[str, ...]
    """The names of those that are learnt, in the order of their first agents."""
    sources: Mapping[str, tuple[str, str]]
    """For each of the others, its key and its value in the setting."""

    def first_agent(self, name: str) -> int:
        return self.policies.index(name)


def as_labels(given: object) -> object:
    """The setting with text in place of its objects, as a run's record holds it."""
    if callable(given):
        raise _refusal(
            "policies is a table, and not a function. Give it names or patterns of agents, as in "
            "{'adversary_*': 'hunter', 'agent_*': 'prey'}."
        )
    if not isinstance(given, Mapping):
        return given
    return {str(key): _label(value) for key, value in given.items()}


def _label(value: object) -> object:
    if isinstance(value, Policy):
        if not value._has_network:
            raise _refusal(f"policies cannot have a {type(value).__name__}. Give its act method.")
        return f"{FROZEN}policy#{hashlib.sha256(value.parameters.tobytes()).hexdigest()[:6]}"
    return label_of(value) if callable(value) else value


def read_map(setting: Mapping[str, str], agents: Agents, environment: str) -> PolicyMap:
    """Give each agent a policy. Its own name comes first, then a pattern, and then `*`."""
    setting = setting or {"*": SHARED}
    keys = [_key_for(name, setting, agents, environment) for name in agents.names]
    sources, names = dict[str, tuple[str, str]](), dict[str, str]()
    for key, value in setting.items():
        if not any(key == name or fnmatchcase(name, key) for name in agents.names):
            near = get_close_matches(key, agents.names, n=1)
            raise _refusal(
                f"policies has {key!r}, which matches no agent of {environment}. "
                + (f"Did you mean {near[0]!r}? " if near else "")
                + f"Its agents are {_listed(agents.names)}."
            )
        if value != RANDOM.label and ":" not in value:
            if not _NAME.fullmatch(value):
                raise _refusal(
                    f"policies cannot give {key!r} {value!r}. Give a name of letters, digits and _ "
                    "to learn a policy, run:RUN for a frozen one, module:function, or random."
                )
            names[key] = value
        elif key in keys:
            name = re.sub(r"[^A-Za-z0-9]+", "_", key).strip("_") or "others"
            while name in (*setting.values(), *sources):
                name += "_"
            names[key], sources[name] = name, (key, value)
    policies = tuple(names[key] for key in keys)
    learnt = tuple(name for name in dict.fromkeys(policies) if name not in sources)
    if not learnt:
        raise _refusal("policies leaves nothing to learn. Give some agent a name for a new policy.")
    found = PolicyMap(policies, learnt, sources)
    for name in dict.fromkeys(policies):
        if name not in sources or sources[name][1].startswith(FROZEN):
            _refuse_unlike(name, found, agents, environment)
    return found


def _key_for(agent: str, setting: Mapping[str, str], agents: Agents, environment: str) -> str:
    if agent in setting:
        return agent
    keys = [key for key in setting if key != "*" and fnmatchcase(agent, key)]
    if len({setting[key] for key in keys}) > 1:
        raise _refusal(
            f"In policies, {agent} matches {' and '.join(map(repr, keys))}, which give it "
            "different policies. Narrow one, or give the agent by its own name."
        )
    if not keys and "*" not in setting:
        raise _refusal(
            f"policies gives {agent} no policy. Add it, or '*' for all the others. The agents of "
            f"{environment} are {_listed(agents.names)}."
        )
    return min(keys, default="*")


def _refuse_unlike(name: str, found: PolicyMap, agents: Agents, environment: str) -> None:
    first = found.first_agent(name)
    for index in (index for index, each in enumerate(found.policies) if each == name):
        for kind in "observations", "actions":
            spaces = getattr(agents, kind)
            if spaces[index] != spaces[first]:
                raise _refusal(
                    f"{agents.names[first]} and {agents.names[index]} of {environment} cannot "
                    f"share a policy, since their {kind} differ: {spaces[first]} and "
                    f"{spaces[index]}. With ppo, appo or impala, give them different ones, as in "
                    f"policies={_suggestion(agents)!r}. Or pad their spaces with a wrapper."
                )


def _suggestion(agents: Agents) -> str:
    """A setting that gives agents one policy if their spaces and their names are alike."""
    stems = [re.sub(r"\d+$", "", name) for name in agents.names]
    kinds = list(zip(agents.observations, agents.actions, strict=True))
    setting = {}
    for name, stem in zip(agents.names, stems, strict=True):
        alike = {
            kind for kind, each in zip(kinds, agents.names, strict=True) if each.startswith(stem)
        }
        key = f"{stem}*" if stem not in ("", name) and len(alike) == 1 else name
        word = re.sub(r"[^A-Za-z0-9]+", "_", key).strip("_")
        setting[key] = word if _NAME.fullmatch(word) else f"agent_{word}"
    return ",".join(map("=".join, setting.items()))  # Both Python and --set take this form.


def fixed_members(
    found: PolicyMap, given: object, agents: Agents, earlier: Policy | None
) -> dict[str, Member]:
    """Load the frozen and scripted policies.

    A run that goes on from `earlier` has the frozen ones that it began with, whatever has become of
    their own runs.
    """
    objects = {str(k): v for k, v in given.items()} if isinstance(given, Mapping) else {}
    members: dict[str, Member] = {}
    for name, (key, label) in found.sources.items():
        own, index = objects.get(key), found.first_agent(name)
        try:
            if not label.startswith(FROZEN):
                script = members[name] = Script(label, own if callable(own) else None)
                if script != RANDOM:
                    script.loaded()
                continue
            if isinstance(own, Policy):
                member = member_for(own, agents.names[index])
            elif isinstance(earlier, Team) and name in earlier.members:
                member = earlier.members[name]
            else:
                member = _from_run(label.removeprefix(FROZEN), name, found, agents)
            refuse_misfit(member, agents, index)
            members[name] = member
        except UsageError as error:
            raise _refusal(f"policies cannot give {key!r} {label}. {error}") from error.__cause__
    return members


def _from_run(run: str, name: str, found: PolicyMap, agents: Agents) -> Member:
    """The policy that played the same agents in another run, or the one that `RUN#NAME` names."""
    policy = load_saved(run).policy
    own = [each for each, its in zip(agents.names, found.policies, strict=True) if its == name]
    members = {id(member): member for member in (member_for(policy, each) for each in own)}
    if len(members) > 1:
        raise UsageError(f"That run has several policies for them. Choose one, with {run}#NAME.")
    return members.popitem()[1]


def refuse_other_agents(policy: Policy, agents: Agents) -> None:
    """Raise `UsageError` unless a trained policy, or a run's several, can play all the agents."""
    if not policy._has_network:
        raise UsageError(
            f"A {type(policy).__name__} plays one agent. To have it play some of several, give its "
            "act method in the policies of rl.train."
        )
    for index, name in enumerate(agents.names):
        refuse_misfit(member_for(policy, name), agents, index)


def refuse_misfit(member: Member, agents: Agents, index: int) -> None:
    """Raise `UsageError` unless a trained policy can play this agent."""
    if isinstance(member, Script):
        if member != RANDOM:
            member.loaded()
        return
    trained, name = member.architecture, agents.names[index]
    for kind, plain in ("observations", plain_observations), ("actions", plain_actions):
        before, now = plain(getattr(trained, kind)), plain(getattr(agents, kind)[index])
        if before != now:
            raise UsageError(
                f"The policy was trained with other {kind} than {name} has: {before}, and not "
                f"{now}. Use the environment and the wrappers that it was trained with."
            )
    if isinstance(trained.observations, Masked) and trained.observations.source == "method":
        raise UsageError(f"The policy needs the mask of action_masks(), which {name} lacks.")
    if trained.network and trained.network.needs_jax:
        trained.network.check()


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names if len(names) <= 12 else (*names[:10], "...", names[-1]))


def _refusal(message: str) -> SettingError:
    return SettingError(KEY, message)
