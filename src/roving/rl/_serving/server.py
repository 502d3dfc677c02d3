"""`roving serve` from start to end: a server that learns, or one that only serves a policy."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
from threadpoolctl import threadpool_limits

from roving._runs.signals import DeferredSignals
from roving._web.listener import Address, HttpListener
from roving.rl._collect.rollout import ReturnAccumulator
from roving.rl._collect.survey import first_observations
from roving.rl._policy.policy import Policy
from roving.rl._policy.spaces import decoder
from roving.rl._serving.app import App
from roving.rl._serving.episodes import Decision, Move, OpenEpisode, Question, Step
from roving.rl._serving.experience import Clients
from roving.rl._serving.requests import Json
from roving.rl._serving.schemas import Forms
from roving.rl._serving.service import Service
from roving.rl._serving.settings import ServerSettings
from roving.rl._train import for_folder, open_folder
from roving.rl._training.algorithm import RunConfig
from roving.rl._training.loop import Callback, Row
from roving.rl._training.training import Training


class Frozen:
    """Serves any saved policy without training it, with a recurrent state for each episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._decode = decoder(policy.architecture.actions)
        self._no_memory = np.zeros(policy.architecture.state_size, np.float32)

    def begin(self, training_enabled: bool) -> OpenEpisode:
        return OpenEpisode(ReturnAccumulator(1, None), trains=False, memory=self._no_memory)

    def decide(self, questions: Sequence[Question]) -> list[Decision]:
        observations = np.array([question.observation for question in questions])
        memories = np.array([question.episode.memory for question in questions])
        outputs, memories = self._policy.forward(observations, memories)
        for question, memory in zip(questions, memories, strict=True):
            question.episode.memory = memory.copy()
        return [
            Decision(self._decode(row), Move(question.observation, row, 0.0, 0))
            for question, row in zip(questions, outputs, strict=True)
        ]

    def learn_from(self, episode: OpenEpisode, step: Step, is_last: bool) -> None:
        raise AssertionError("None of its episodes trains.")

    def figures(self) -> Json:
        return {"training": False}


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


def serve_frozen(policy: Policy, title: str, server: Server) -> NoReturn:
    """Answer calls with a saved policy, until the process is stopped."""
    forms = Forms(policy.architecture.observations, policy.architecture.actions)
    service = Service(Frozen(policy), forms, server.settings)
    with HttpListener(server.address) as listener, threadpool_limits(1):
        listener.serve(App(service, server.token, title))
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
        forms = Forms(env.observations, env.actions, env.pixels)
        service = Service(clients, forms, server.settings)
        before = (folder.metrics() or [{}])[-1]
        learner = clients.learner()
        stack.enter_context(threadpool_limits(1))
        training = Training(config, folder, learner, partial(_metrics_of, service, before))
        if config.budget.seconds:
            deadline = time.monotonic() + config.budget.seconds - before.get("seconds", 0)
        with suppress(_OutOfTime):
            training.run(callback, check_stop)
        metrics = folder.metrics()
        evaluations = [
            (row["eval_return_mean"], row["iteration"])
            for row in metrics
            if row.get("eval_return_mean") is not None
        ]
        if not evaluations:
            return metrics, None
        best, iteration = max(evaluations)
        folder.update(result={"iteration": iteration, "return_mean": best})
        return metrics, best


def _metrics_of(service: Service, before: Row) -> Row:
    """The server's columns of a metrics row. Totals go on from the row `before`."""
    now = service.figures()
    totals = {key: before.get(key, 0) + now[key] for key in _TOTALS}
    return totals | {"open_episodes": now["open_episodes"]}
