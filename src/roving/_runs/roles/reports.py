"""What the conductor tells people."""

import shlex
import signal
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from roving._runs.roles.replica import Replica
from roving._standalone.inventory import visible_gpus

_MOST_NAMED = 4
_FEWEST_CROWDED = 4


def names(replicas: Sequence[Replica]) -> str:
    named = ", ".join(replica.name for replica in replicas[:_MOST_NAMED])
    return named + f" and {len(replicas) - _MOST_NAMED} more" * (len(replicas) > _MOST_NAMED)


def fate(replica: Replica) -> str:
    assert replica.exit
    return f"{replica} {replica.exit.cause}"


def headline(failed: Sequence[Replica], size: int) -> str:
    first = failed[0]
    assert first.exit
    if first.exit.is_hopeless:
        return f"The group cannot start: {fate(first)}."
    return f"{first} failed{' first' * (size > 1)}: it {first.exit.cause}."


def failure(
    headline: str, failed: Sequence[Replica], suspects: Sequence[Replica], sequel: str, run: str
) -> str:
    first, *others = failed
    assert first.exit
    lines = ["", headline]
    if first.last_lines:
        lines += "", textwrap.indent("\n".join(first.last_lines), "    "), ""
    if first.exit.status == 128 + signal.SIGILL:
        lines.append(
            "Install a build of the library for older CPUs, or keep the role to newer machines. "
            "`roving doctor` lists the features that they lack."
        )
    if others and not first.exit.is_hopeless:
        lines.append(f"Then {names(others)} failed too.")
    if suspects:
        lines.append(
            f"The cause may be in {names(suspects)}, which printed a traceback before that but did "
            "not exit."
        )
    if first.last_lines and not first.exit.is_hopeless:
        lines.append(f"All of its output: roving logs {shlex.quote(run)} --job {first.name}")
    return "\n".join([*lines, sequel]).rstrip()


def half_started(replicas: Sequence[Replica], seconds: float) -> str:
    missing = [replica for replica in replicas if not replica.card]
    reason = next(filter(None, (replica.why_pending for replica in missing)), "still starting")
    return (
        f"The group cannot start: {len(replicas) - len(missing)} of {len(replicas)} replicas have "
        f"waited {seconds:g} s (`start_timeout`) for {names(missing)}: {reason.rstrip('.')}. "
        "No command was run. Ask for less, or on Slurm for one allocation: --nodes 2 or more."
    )


def placement(replicas: Sequence[Replica]) -> str:
    hosts = Counter(replica.host for replica in replicas)
    shares = [f"{count} on {host}" for host, count in sorted(hosts.items())]
    where = f": {', '.join(shares)}" if len(hosts) <= 8 else f" on {len(hosts)} hosts"
    return f"{len(replicas)} {'replicas are' if replicas[1:] else 'replica is'} running{where}."


def of_placement(replicas: Sequence[Replica], is_here: bool) -> Iterator[str]:
    if is_here:
        wanted, there = sum(r.team.resources.gpu or 0 for r in replicas), len(visible_gpus())
        if 0 < there < wanted:
            yield f"The replicas ask for {wanted} GPUs, and share the {there} of this machine."
        return
    ((host, count),) = Counter(replica.host for replica in replicas).most_common(1)
    crowd = [r for r in replicas if r.host == host and not r.team.resources.cpu]
    cpus = max((replica.card["cpus"] for replica in crowd if replica.card), default=0)
    is_lopsided = count >= _FEWEST_CROWDED and count > 3 / 4 * len(replicas)
    if is_lopsided and len(crowd) > cpus and not any(r.team.backend.counts_cpus for r in crowd):
        yield (
            f"{count} of {len(replicas)} replicas are on {host}, and share its {cpus} CPUs. They "
            "ask for no `cpu`, so that machine seemed to have room. Give each role the `cpu` that "
            "it needs, and check that nothing keeps them off the other machines."
        )


def all_alone(size: int) -> str:
    return (
        f"No replica has yet listened on the address that it was given, so each of the {size} may "
        "be doing the whole job alone: TF_CONFIG and RANK divide no work by themselves. Use a "
        "tf.distribute strategy, torch.distributed.init_process_group() or "
        "jax.distributed.initialize(). If they need not talk, set `warn_after` to 0."
    )
