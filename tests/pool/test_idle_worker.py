"""What a pool imports before its first task. Each of thousands of workers pays for its part."""

import pytest

# Add a module here only if every worker needs it. Otherwise import it where it is used.
OF_EVERY_WORKER = {
    "roving": "_config _core _cpus _errors _fiber _init _interpreter _lazy _messages _stdlib "
    "_variables _version context pool process",
    "roving._config": "resources",
    "roving._core": "flush in_flight large_values loop path_mapping routing spawn start_method "
    "state wire worker_main",
    "roving._core.state": "imports libraries project rebuild reducers resources restore snapshot "
    "spawn_data",
    "roving._core.wire": "by_value frames pickling sockets",
    "roving.pool": "_share _worker_main",
}
ALSO_IN_A_JOB = {"roving._core.versions", "roving._runner", "roving._runner.sysinfo"}
HEAVY = {
    "ast", "asyncio", "cloudpickle", "ctypes", "dataclasses", "dis", "gymnasium", "hashlib",
    "inspect", "jax", "logging", "msgspec", "numpy", "psutil", "rich", "ssl", "tarfile", "torch",
    "zipfile",
}  # fmt: skip


@pytest.mark.parametrize("route", ["direct", "supervised"])
def test_an_idle_worker_imports_only_what_it_needs(scripts, request, route):
    request.getfixturevalue(route)
    source = """
        import roving

        with roving.Pool(1) as pool:
            print(*pool.apply(eval, ("list(__import__('sys').modules)",)))
    """
    loaded = set(scripts.output(source).split())
    expected = {
        f"{package}.{name}" for package, names in OF_EVERY_WORKER.items() for name in names.split()
    }
    if route == "supervised":
        expected |= ALSO_IN_A_JOB
    assert {name for name in loaded if name.startswith("roving.")} == expected
    assert loaded & HEAVY == set()


def test_the_first_worker_does_not_wait_for_the_driver_to_import_asyncio(scripts, direct):
    source = """
        import resource, sys, roving

        def on_event(event, arguments):
            if event == "subprocess.Popen":
                print("asyncio" in sys.modules)

        # A worker would repeat a bare call.
        _ = resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
        sys.addaudithook(on_event)
        with roving.Pool(1) as pool:
            limits = pool.apply(resource.getrlimit, (resource.RLIMIT_NOFILE,))
        assert limits == (1024, 1024)
    """
    assert scripts.output(source) == "False"
