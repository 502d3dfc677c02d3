"""A `VectorEnv`'s worker: it says where it is, and then sends one reply to each request.

A request names a method of `EnvRunner`, the environments to run it on, and the arguments for each.
"""

import ctypes
import faulthandler
import os
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any, NamedTuple, Self

import gymnasium

import roving
from roving.connection import Connection
from roving.rl._vector import encoding
from roving.rl._vector.encoding import Env, EnvDescription, Info, ResetResult, StepResult

_BUSY_WAIT_SECONDS = 0.001
_REST_AFTER_A_MISS = 16
NO_ENVIRONMENT = -1
"""The index for no environment in particular, as in an error about a whole request."""


class RaisedError(NamedTuple):
    """An exception, in a form that can always be sent and received."""

    what: str
    """What the environment did, as the verb of a sentence about it."""
    traceback: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException, what: str) -> Self:
        pickled = None
        with suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(what, "".join(traceback.format_exception(error)).rstrip(), pickled)


class EnvRunner:
    """One environment in a worker. Its methods are the operations that the driver can request."""

    _env: Env

    def __init__(self, make: Callable[[], Env]) -> None:
        self._make = make

    def build(self) -> EnvDescription:
        env = self._make()
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"its function gave a {type(env).__name__}, not a gymnasium.Env")
        self._env = env
        return EnvDescription(
            env.observation_space, env.action_space, env.metadata, env.render_mode
        )

    def rebuild(self, assigned: Mapping[tuple[str, str], Any], keywords: dict[str, Any]) -> None:
        """Build the environment again, and reset it so that it is seeded and can be rendered."""
        with suppress(Exception, SystemExit):  # It has failed once already.
            self.close()
        self.build()
        for (setter, name), value in assigned.items():
            getattr(self, setter)(name, value)
        self.reset(keywords)

    def reset(self, keywords: dict[str, Any]) -> ResetResult:
        observation, info = self._env.reset(**keywords)
        return observation, _checked(info)

    def step(self, action: Any, reset_instead: bool, reset_at_end: bool) -> StepResult:
        if reset_instead:
            observation, info = self.reset({})
            return observation, 0.0, False, False, info, None
        observation, reward, terminated, truncated, info = self._env.step(action)
        info, last = _checked(info), None
        if reset_at_end and (terminated or truncated):
            last = deepcopy((observation, info))  # The reset may write over them.
            observation, info = self.reset({})
        return observation, float(reward), bool(terminated), bool(truncated), info, last

    def get(self, name: str) -> Any:
        return self._env.get_wrapper_attr(name)

    def has(self, name: str) -> bool:
        return self._env.has_wrapper_attr(name)

    def call(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.get(name)(*args, **keywords)

    def call_or_get(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        found = self.get(name)
        return found(*args, **keywords) if callable(found) else found

    def set_where_found(self, name: str, value: Any) -> None:
        self._env.set_wrapper_attr(name, value)

    def set_outermost(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)

    def is_wrapped(self, wrapper: type) -> bool:
        layer = self._env
        while isinstance(layer, gymnasium.Wrapper):
            if isinstance(layer, wrapper):
                return True
            layer = layer.env
        return False

    def close(self) -> None:
        if (env := vars(self).pop("_env", None)) is not None:
            env.close()


def _checked(info: Info) -> Info:
    """Check an info here, since an error in merging them would not say whose it was."""
    if type(info) is not dict and not isinstance(info, Mapping):
        raise TypeError(f"its info is a {type(info).__name__}, not a dict")
    return info


class _BusyWait:
    """Polls for the next request, instead of sleeping, while requests follow replies closely.

    Waking a core takes longer than stepping a small simulator. The polling gives way to any other
    process, and pauses for some requests after two in a row were slow to come.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._misses = self._rests = 0

    def wait(self) -> None:
        if self._rests:
            self._rests -= 1
            return
        deadline = time.perf_counter() + _BUSY_WAIT_SECONDS
        while not self._connection.poll():
            if time.perf_counter() > deadline:
                # A driver that is slow to ask needs the core more. One miss may be chance.
                self._rests = _REST_AFTER_A_MISS if self._misses else 0
                self._misses = 1
                return
            os.sched_yield()
        self._misses = 0


class WorkerProcess(roving.Process):
    """A worker that stays off the driver's GPU, as those that collect rollouts do."""

    def _first_variables(self, worker_group: Any) -> dict[str, str]:
        from roving.rl._collect.workers import jax_variables  # Only the driver needs that module.

        return jax_variables(has_gpus=bool(worker_group.resources.gpu))

    def exit_message(self) -> str:
        """Say how it ended, once it has, in the words that all of Roving uses."""
        return self._worker.exit_message()


def serve(env_fns: Mapping[int, Callable[[], Env]], driver: Connection, running: Any) -> None:
    """Run a worker until the driver asks it to exit, or goes away.

    `running` is a shared integer that tells the driver which environment was running at a crash.
    """
    # The driver decides what Ctrl-C means. SIG_IGN would pass to programs that environments start.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    faulthandler.enable()  # The only traceback that a crash in native code leaves.
    try:
        running = running.get_obj()
    except roving.RovingError:
        running = ctypes.c_int()  # From another host, each write would be a round trip.
    runners = {index: EnvRunner(make) for index, make in env_fns.items()}
    with ExitStack() as closing, suppress(EOFError, ConnectionError):
        for runner in runners.values():
            closing.callback(runner.close)
        driver.send(f"pid {os.getpid()} on {socket.gethostname()}")
        busy_wait = _BusyWait(driver)
        while _handle_request(driver, runners, running):
            busy_wait.wait()


def _handle_request(
    driver: Connection, runners: Mapping[int, EnvRunner], running: ctypes.c_int
) -> bool:
    """Receive one request and reply to it. Returns False if it is the request to exit."""
    try:
        request = driver.recv()
    except (EOFError, ConnectionError):
        raise
    except Exception as error:
        _fail_request(driver, RaisedError.of(error, "could not unpickle what was sent"))
        return True
    if request is None:
        return False
    operation, indices, arguments = request
    perform = getattr(EnvRunner, operation)
    results, errors = {}, {}
    for index, own in zip(indices, encoding.unpack_column(arguments), strict=True):
        running.value = index
        try:
            results[index] = perform(runners[index], *own)
        except BaseException as error:  # Even `sys.exit` must not end the other environments.
            errors[index] = RaisedError.of(error, "raised an exception")
    running.value = NO_ENVIRONMENT
    try:
        table = encoding.pack_steps(list(results.values())) if operation == "step" else None
        _send(driver, results, errors, table)
    except ConnectionError:
        raise
    except Exception as error:
        raised = RaisedError.of(error, "gave something that cannot be pickled")
        if culprits := [index for index, result in results.items() if not _can_pickle(result)]:
            errors |= dict.fromkeys(culprits, raised)
            _send(driver, {i: result for i, result in results.items() if i not in errors}, errors)
        else:
            _fail_request(driver, raised)
    return True


def _send(
    driver: Connection,
    results: dict[int, Any],
    errors: dict[int, RaisedError],
    table: encoding.PackedSteps | None = None,
) -> None:
    driver.send(
        (list(results), table, None if table else encoding.pack_column([*results.values()]), errors)
    )


def _fail_request(driver: Connection, raised: RaisedError) -> None:
    _send(driver, {}, {NO_ENVIRONMENT: raised})


def _can_pickle(value: object) -> bool:
    import cloudpickle

    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
