"""`roving serve`: the policy server, in this process or as a job."""

import os
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from roving._cli import training
from roving._cli.launch import Launch, flag_of, is_inside_a_run, with_launch_options
from roving._cli.output import JsonFlag, show_result, stray_output_to_stderr
from roving._errors import UsageError, require_extra
from roving._messages import say, show_return
from roving._variables import BUNDLE
from roving.rl._algorithms import ALGORITHMS

if TYPE_CHECKING:
    from roving._runs.submission import Submission
    from roving._web.listener import Address
    from roving._web.tokens import Token
    from roving.rl._experiments import Experiment
    from roving.rl._training.algorithm import RunConfig

_LEARNERS = ", ".join(name for name, entry in ALGORITHMS.items() if "learn" in entry.extras)
_LOOPBACK = "127.0.0.1"
_FOR_WORKERS = "workers_on", "worker_cpu", "worker_gpu", "worker_memory", "workers_per_job", "nodes"


@with_launch_options
def serve(
    algorithm: Annotated[
        str | None, Argument(metavar="ALGO", help=f"{_LEARNERS}.", show_default=False)
    ] = None,
    env: Annotated[
        str | None,
        Argument(metavar="ENV", help="A Gymnasium id, for its spaces.", show_default=False),
    ] = None,
    spaces: Annotated[
        str | None, Option(metavar="FILE", help="In place of ENV: its spaces, in a file.")
    ] = None,
    policy: Annotated[
        str | None, Option(metavar="RUN", help="Serve this run's best policy, and learn nothing.")
    ] = None,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = _LOOPBACK,
    port: Annotated[
        int, Option(metavar="P", min=0, max=65535, help="The port; 0 takes any.")
    ] = 9900,
    tls_cert: Annotated[
        str | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[
        str | None, Option(metavar="FILE", help="Its key, unless that is in the same file.")
    ] = None,
    seed: Annotated[
        str | None,
        Option(metavar="S", help="The seed of the first policy and its noise. By default, 0."),
    ] = None,
    steps: training.Steps = None,
    seconds: training.Seconds = None,
    until: training.Until = None,
    assignments: training.Assignments = None,
    log_to: training.LogTo = None,
    fresh: training.Fresh = False,
    as_json: JsonFlag = False,
    *,
    launch: Launch,
) -> None:
    """Train a policy from simulators that call in, or serve a frozen one.

    The same command resumes, and with no budget it serves until it is stopped. The token is
    ROVING_TOKEN, or else one is made. --seconds counts the time spent waiting for clients too.

    --set takes the algorithm's settings. Here envs only shapes a batch, and does not limit clients.
    It also takes two more, which may change when a run resumes. An episode with no call for
    abandon_seconds (600) is closed, and no more than max_open_episodes (10000) may be open. The
    metrics abandoned_episodes and open_episodes count them.

    An evaluation is the mean return of the clients' last eval_episodes episodes. Those with a
    logged action are left out, and so are those in which apex explores most.

    The server keeps up to 1,024 connections that have not sent the token, and half of ulimit -n
    that have. It closes the oldest to make room, so a client must be ready to connect again.
    """
    from roving._runs.files import safe_name
    from roving._web.listener import Address
    from roving.rl._experiments import from_words

    for flag, value in (("--tls-cert", tls_cert), ("--tls-key", tls_key), ("--spaces", spaces)):
        if value == "":  # Usually a shell variable that was never set.
            raise UsageError(f"{flag} cannot be ''. Give a file, or leave the option out.")
    if tls_key and not tls_cert:
        raise UsageError("--tls-key needs its certificate. Add --tls-cert FILE.")
    address = Address(host, port, tls_cert, tls_key)
    flags = training.flags_given(log_to, seed=seed, steps=steps, seconds=seconds, until=until)
    changes = training.changes_in(assignments)
    if policy is not None:
        others = {"ALGO": algorithm, "--spaces": spaces, "--fresh": fresh}
        _refuse_with_policy(
            [name for name in others if others[name]] + [*map(flag_of, flags)], launch
        )
        return _serve_frozen(policy, address, changes, as_json)

    if not algorithm or bool(env) == bool(spaces):
        raise UsageError(
            "Give an algorithm, and either an environment or --spaces FILE, as in "
            "`roving serve ppo CartPole-v1`; or give --policy RUN."
        )
    _refuse_launch_options(launch)
    stem = f"serve-{algorithm}-{env or Path(spaces or '').stem}-seed{seed or 0}"
    experiment = from_words(algorithm, env or "", flags, changes)
    experiment = replace(experiment, name=safe_name(stem), is_served=True, spaces=spaces)
    where = training.place(launch, stem)
    if isinstance(where, training.Here):
        config = training.config_of(experiment, fresh, where.name, where.out)
        return _serve_here(config, where, address, experiment, as_json)
    judged = training.refuse_before_sending(experiment, fresh, where)
    training.provide_for(experiment, where, judged)
    words = [*_listening(address, where), *experiment.words()]
    return training.run_elsewhere(where, "serve", words, fresh, as_json)


def _refuse_with_policy(for_learning: list[str], launch: Launch) -> None:
    if for_learning:
        name = for_learning[0]
        raise UsageError(f"{name} has no effect with --policy, which learns nothing. Drop it.")
    if launch:
        flag = flag_of(next(iter(launch)))
        raise UsageError(
            f"{flag} has no effect with --policy, which starts no run. To serve it as a "
            "job, use `roving run [OPTIONS] --secret ROVING_TOKEN -- roving serve --policy RUN`."
        )


def _refuse_launch_options(launch: Launch) -> None:
    from roving._web.tokens import VARIABLE

    if flags := [flag_of(key) for key in _FOR_WORKERS if key in launch]:
        raise UsageError(f"{flags[0]} has no effect here: a server has no workers. Drop it.")
    if any(item.partition("=")[0] == VARIABLE for item in launch.get("env", ())):
        raise UsageError(
            f"-e would store {VARIABLE} with the run. Export it, and the job gets it as a secret."
        )


def _serve_here(
    config: "RunConfig",
    here: training.Here,
    address: "Address",
    experiment: "Experiment",
    as_json: bool,
) -> None:
    from roving._web.tokens import token_for
    from roving.rl._serving.server import Server, serve_and_learn
    from roving.rl._serving.service import ServerSettings
    from roving.settings import parse_struct

    token = token_for(config.path)
    announce = partial(_announce, _about(token))
    server = Server(
        address, token.value, parse_struct(ServerSettings, experiment.settings), announce
    )
    with here.showing(config, secret=token.value) as (show, register):
        metrics, best = serve_and_learn(config, server, show, register)
    summary = training.summary_of(str(config.path), metrics, {"return_mean": best})
    lines = [f"Learnt from {summary['steps']:,} steps. Best evaluation: {show_return(best)}"]
    if BUNDLE not in os.environ:  # A job's paths mean nothing to the reader.
        lines.append(f"Serve it frozen: roving serve --policy {shlex.quote(str(config.path))}")
    show_result(summary, "\n".join(lines), as_json=as_json)


def _serve_frozen(run: str, address: "Address", changes: dict[str, str], as_json: bool) -> None:
    from roving._runs.files import find
    from roving._web.tokens import token_for
    from roving.rl._policy_files import load_policy, policy_for
    from roving.rl._serving.configure import inference_only_settings
    from roving.rl._serving.server import Server, serve_inference_only
    from roving.rl._settings import split_name

    require_extra("web", "uvicorn", "httptools")
    settings = inference_only_settings(changes)
    with stray_output_to_stderr():
        policy = policy_for(load_policy(run), agent=None)
    token = token_for(find(split_name(run)[0]))

    def announce(url: str) -> None:
        _announce(_about(token), url)
        if as_json:
            file = token.file and str(token.file)
            show_result({"url": url, "token_file": file}, "", as_json=True)

    serve_inference_only(policy, Server(address, token.value, settings, announce))


def _listening(address: "Address", submission: "Submission") -> list[str]:
    """Give the job its token, and return the arguments that say where it listens."""
    from roving._web.tokens import VARIABLE, token_for

    words = [f"--host={address.host}", f"--port={address.port}"]
    # A private key is not added to what is shipped.
    for flag, path in (("--tls-cert", address.certificate), ("--tls-key", address.key)):
        if path:
            is_shared = os.path.exists(path) and not submission.backend.isolated
            words.append(f"{flag}={os.path.abspath(path) if is_shared else path}")
    if address.host == _LOOPBACK and not submission.backend.is_here:
        say(f"It will listen on the job's own {_LOOPBACK}. Use a tunnel, or give --host.")

    # It is made here, since whatever the job prints is kept in the run folder.
    token = None if submission.settings.dry_run else token_for(submission.entry.local)
    submission.secrets[VARIABLE] = token.value if token else ""
    if token:
        say(_about(token))
    return words


def _about(token: "Token") -> str:
    if token.file is None:
        return "Clients need the token that is in ROVING_TOKEN."
    if is_inside_a_run():  # Its output is kept in the run folder.
        return f"Clients need the token that is in {token.file}."
    return f"Clients need this token, kept in {token.file}:\n  export ROVING_TOKEN={token.value}"


def _announce(about_token: str, url: str) -> None:
    say(f"{about_token}\nServing at {url} and waiting for clients. That page describes the calls.")
