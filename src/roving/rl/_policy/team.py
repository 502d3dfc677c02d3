"""Several policies that play one environment together, and the functions that stand in for some."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

from roving import UsageError
from roving.rl._policy.layers import Architecture
from roving.rl._policy.policy import Policy, Tensors, policy_from, policy_tensors
from roving.settings import unknown

_OFFERED = "mask", "agent", "rng"


class Script(NamedTuple):
    """A function from an observation to an action, which plays in place of a policy."""

    label: str
    """Its `module:name`. If it was given as an object, `#` and some digits follow."""
    function: Callable[..., Any] | None = None

    def loaded(self) -> tuple[Callable[..., Any], list[str]]:
        """The function, and which of `mask`, `agent` and `rng` it takes after the observation."""
        function = self.function
        if function is None and "#" in self.label:
            raise UsageError(
                f"The scripted policy {self.label.partition('#')[0]} was given as a function, "
                "which a checkpoint cannot hold. To train on, give policies again. To play it, use "
                "the policy that rl.train returned, or train with the function's module:name."
            )
        try:
            function = function or pkgutil.resolve_name(self.label)
            signature = inspect.signature(function)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"Could not import the scripted policy {self.label}: {error}. Give module:name, of "
                "a function that Python can import from this folder, or run:RUN for a frozen one."
            ) from error
        taken = [name for name in _OFFERED if name in list(signature.parameters)[1:]]
        try:
            signature.bind(None, **dict.fromkeys(taken))
        except TypeError as error:
            raise UsageError(
                f"The scripted policy {self.label.partition('#')[0]} cannot be called: {error}. It "
                f"must take an observation, and may take {', '.join(_OFFERED)} by name."
            ) from None
        return function, taken


RANDOM = Script("random")
"""Takes any action that is allowed, each as often as any other."""

Member = Policy | Script


class Team(Policy):
    """The policies of a run that has several. `team[name]` gives one of them.

    Its own architecture and numbers are those of the first that was learnt. It acts as that one
    only if no other was learnt.
    """

    def __init__(
        self, members: Mapping[str, Member], agents: Mapping[str, str], learnt: Sequence[str]
    ) -> None:
        """`agents` has the name of each agent's policy."""
        self.members, self.agents, self.learnt = dict(members), dict(agents), tuple(learnt)
        first = self[learnt[0]]
        normaliser = first.observation_mean, first.observation_scale
        super().__init__(first.architecture, first.parameters, *normaliser, first.action_std)

    def __getitem__(self, name: str) -> Policy:
        if name not in self.members:
            raise unknown("policy", name, self.members)
        if isinstance(member := self.members[name], Script):
            raise UsageError(f"The policy {name} is scripted, and has no network. Choose another.")
        return member

    def only(self) -> Policy:
        """The one policy that was learnt."""
        if self.learnt[1:]:
            raise UsageError(
                f"The run learnt several policies: {', '.join(self.learnt)}. Choose one, with "
                f"rl.load_policy(run, name={self.learnt[0]!r}), result.policy[{self.learnt[0]!r}] "
                f"or, on the command line, RUN#{self.learnt[0]}."
            )
        return self[self.learnt[0]]

    def act(self, observation: Any, mask: Any = None) -> Any:
        return self.only().act(observation, mask)

    def act_batch(self, observations: Any, **options: Any) -> Any:
        return self.only().act_batch(observations, **options)

    def reset(self, rows: Any = None) -> None:
        for name in self.learnt:
            self[name].reset(rows)

    def to_torch(self) -> Any:
        return self.only().to_torch()

    def with_members(self, members: Mapping[str, Member]) -> "Team":
        """A copy with these in place of the members of the same names."""
        return Team({**self.members, **members}, self.agents, self.learnt)

    def to_facts(self) -> dict[str, Any]:
        """What a checkpoint stores of it, beside the numbers."""
        members = {
            name: each.label if isinstance(each, Script) else each.architecture.to_facts()
            for name, each in self.members.items()
        }
        return {"members": members, "agents": self.agents, "learnt": self.learnt}

    @classmethod
    def from_checkpoint(cls, facts: Mapping[str, Any], tensors: Tensors, prefix: str) -> "Team":
        members: dict[str, Member] = {}
        for name, stored in facts["members"].items():
            own = prefix if name == facts["learnt"][0] else f"{prefix}.team.{name}"
            if isinstance(stored, str):
                members[name] = Script(stored)
            else:
                members[name] = policy_from(Architecture.from_facts(stored), tensors, own)
        return cls(members, facts["agents"], facts["learnt"])

    def _further_tensors(self) -> Tensors:
        return {
            key: tensor
            for name, member in self.members.items()
            if isinstance(member, Policy) and name != self.learnt[0]
            for key, tensor in policy_tensors(member, f"team.{name}").items()
        }

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return Team, (self.members, self.agents, self.learnt)

    def __repr__(self) -> str:
        return f"<Team of {', '.join(self.members)}>"


def member_for(policy: Policy, agent: str) -> Member:
    """What plays `agent`. A single policy plays every agent."""
    if not isinstance(policy, Team):
        return policy
    if agent not in policy.agents:
        raise UsageError(
            f"The run has no policy for the agent {agent}, but only for {', '.join(policy.agents)}."
            " Use an environment with the same agents."
        )
    return policy.members[policy.agents[agent]]
