"""`roving serve` from start to end: a server that learns, or one that only serves a policy."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, NoReturn

from threadpoolctl import threadpool_limits

from roving._web.listener import Address, HttpListener
from roving.rl._collect.survey import first_observations
from roving.rl._policy.policy import Policy
from roving.rl._serving.app import App
from roving.rl._serving.policies import Clients, InferenceOnly
from roving.rl._serving.schemas import Schemas
from roving.rl._serving.service import ServerSettings, Service
from roving.rl._train import for_folder, open_folder
from roving.rl._training.algorithm import RunConfig
from roving.rl._training.loop import Callback, Row
from roving.rl._training.training import Training
from roving.runs import DeferredSignals

_TOTALS = "dropped_steps", "abandoned_episodes"


class Server(NamedTuple):
    """Where and how a server listens."""

    address: Address
    token: str
    settings: ServerSettings
    announce: Callable[[str], None]
    """Gets the URL, once calls are being answered."""


class _OutOfTime(Exception):
    """Ends a wait at the time budget. `Training` checks that only between iterations."""


def serve_inference_only(policy: Policy, server: Server) -> NoReturn:
    """Answer calls with a saved policy, until the process is stopped."""
    schemas = Schemas(policy.architecture.observations, policy.architecture.actions)
    service = Service(InferenceOnly(policy), schemas, server.settings)
    with HttpListener(server.address) as listener, threadpool_limits(1):
        listener.serve(App(service, server.token, "Roving: a frozen policy"))
        server.announce(listener.url)
        while True:
            listener.check(wait_seconds=0.5)


def serve_and_learn(
    config: RunConfig, server: Server, callback: Callback, on_start: Callable[[], object]
) -> tuple[list[Row], float | None]:
    """Learn from clients until the budget is spent, and return the metrics and the best evaluation.

    `on_start` is called once the run's folder is open.
    """
    deadline = math.inf

    def open_up() -> None:
        listener.serve(App(service, server.token, f"Roving: {config.algorithm} on {env.name}"))
        server.announce(listener.url)

    def check_stop() -> None:
        signals.check()
        listener.check()
        if time.monotonic() > deadline:
            raise _OutOfTime

    with ExitStack() as stack:
        signals = stack.enter_context(DeferredSignals())
        listener = stack.enter_context(HttpListener(server.address))
        folder = stack.enter_context(open_folder(config))
        on_start()
        if folder.resumed:
            config = for_folder(config, folder)
        else:
            config = config.fitted_to(first_observations(config.environment))
        env = config.environment
        clients = Clients(config, open_up, check_stop)
        schemas = Schemas(env.observations, clients.algorithm.architecture.actions, env.pixels)
        service = Service(clients, schemas, server.settings)
        before = (folder.metrics() or [{}])[-1]
        clients.algorithm.attach(clients)
        stack.enter_context(threadpool_limits(1))
        training = Training(folder, clients.algorithm, partial(_metrics_of, service, before))
        if config.budget.seconds:
            deadline = time.monotonic() + config.budget.seconds - before.get("seconds", 0)
        with suppress(_OutOfTime):
            training.run(callback, check_stop)
        if best := training.best:
            folder.update(result={"iteration": best.iteration, "return_mean": best.return_mean})
        return folder.metrics(), best.return_mean if best else None


def _metrics_of(service: Service, before: Row) -> Row:
    """The server's columns of a metrics row. Totals go on from the row `before`."""
    now = service.metrics()
    totals = {key: before.get(key, 0) + now[key] for key in _TOTALS}
    return totals | {"open_episodes": now["open_episodes"]}
