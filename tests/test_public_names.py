"""Every name here is a promise: programs written against it must keep working."""

import importlib
import inspect
import multiprocessing
import pkgutil

import pytest

import roving

pytestmark = pytest.mark.pure

MODULES = {
    "backend": "get_backend",
    "connection": "Client Connection Listener Pipe wait",
    "context": "AuthenticationError BaseContext BufferTooShort Process ProcessError TimeoutError",
    "dummy": " ".join(importlib.import_module("multiprocessing.dummy").__all__),
    "experimental": "ring",
    "futures": "Executor",
    "joblib": "",
    "managers": "AsyncManager BaseManager BaseProxy Manager RemoteError SharedMemoryManager "
    "SyncManager Token",
    "pool": "ApplyResult AsyncResult BatchResult IMapIterator IMapUnorderedIterator MapResult "
    "MaybeEncodingError Pool RemoteTraceback TaskTimeout ThreadPool",
    "process": "BaseProcess Process active_children current_process parent_process",
    "queues": "Empty Full JoinableQueue Queue SimpleQueue",
    "ring": "Ring RingMember",
    "rl": "Algorithm AlgorithmSettings BatchEnv Batched CollectedRollout Collector Controls "
    "EnvCall Episode EpisodeLost EpisodeSpec EpsilonGreedy EvolutionAlgorithm EvolutionSettings "
    "Exploration GradientAlgorithm GradientSettings Iteration LearnerState LossBatch "
    "Match Maximum Policy PolicyClient Preset Result Returns Rollout RolloutArrays RolloutSpec "
    "RunConfig TrainState UpdateInputs VectorEnv evaluate load_policy maximize plot train",
    "runs": "Checkpoint DeferredSignals Interrupted Record RunFolder as_path best_checkpoint "
    "checkpoint_paths find_run find_runs folder_for newest_checkpoint notice read_checkpoint "
    "read_metrics read_record replacing safe_name",
    "settings": "Document SettingError parse parse_struct read_table refuse_idle unknown",
    "shared_memory": "ShareableList SharedMemory",
    "sharedctypes": "Array RawArray RawValue Synchronized SynchronizedArray SynchronizedBase "
    "SynchronizedString Value copy synchronized",
    "synchronize": "Barrier BoundedSemaphore Condition Event Lock LockAbandoned RLock Semaphore",
}
BEYOND_THE_STANDARD = {
    "Executor", "Ring", "RovingError", "Run", "RunStatus", "UsageError", "WorkerLost", "config",
    "init", "log", "meta", "reset", "run_dir", "should_stop", "submit", "submit_all",
}  # fmt: skip


def test_the_package_has_all_of_multiprocessing_and_little_else():
    assert set(roving.__all__) == set(multiprocessing.__all__) | BEYOND_THE_STANDARD
    assert all(hasattr(roving, name) for name in roving.__all__)
    found = {module.name for module in pkgutil.iter_modules(roving.__path__)}
    assert {name for name in found if not name.startswith("_")} == {*MODULES, "backends"}


@pytest.mark.parametrize("name", MODULES)
def test_each_module_has_its_names(name):
    module = importlib.import_module(f"roving.{name}")
    assert sorted(module.__all__) == sorted(MODULES[name].split())
    assert all(hasattr(module, public) for public in module.__all__)
    inside = pkgutil.iter_modules(getattr(module, "__path__", []))
    assert {child.name for child in inside if not child.name.startswith("_")} <= {*module.__all__}


@pytest.mark.parametrize(
    "path",
    [
        "pool.Pool",
        "pool.ApplyResult",
        "pool.IMapIterator",
        "connection.Connection",
        "queues.JoinableQueue",
        "queues.SimpleQueue",
        "synchronize.Barrier",
        "synchronize.Event",
    ],
)
def test_methods_take_the_standard_librarys_arguments_in_its_order(path):
    module, name = path.split(".")
    ours, theirs = (
        getattr(importlib.import_module(f"{package}.{module}"), name)
        for package in ("roving", "multiprocessing")
    )
    for method, standard in inspect.getmembers(theirs, inspect.isfunction):
        if not method.startswith("_") and method != "Process":
            wanted = list(inspect.signature(standard).parameters)
            given = list(inspect.signature(getattr(ours, method)).parameters)
            assert given[: len(wanted)] == wanted, method


def test_importing_is_light_and_starts_nothing(scripts):
    source = """
        import os, sys, threading
        before = os.listdir("/dev/fd")
        import roving
        heavy = {"asyncio", "cloudpickle", "msgspec", "numpy", "psutil", "ssl", "subprocess"}
        print(heavy & set(sys.modules), threading.active_count(), os.listdir("/dev/fd") == before)
        print(roving.connection.Connection.__name__, roving.managers.AsyncManager.__name__)
    """
    assert scripts.output(source) == "set() 1 True\nConnection AsyncManager"
