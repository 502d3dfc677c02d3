import multiprocessing
import os

import pytest
from support import announce_and_block, announced_pid, finish, start, wait_for_file, wait_until

import roving
from roving.managers import AsyncManager, BaseManager, BaseProxy
from roving.synchronize import LockAbandoned


@pytest.fixture
def manager():
    with roving.Manager() as manager:
        yield manager


def fill(shared, key):
    shared["lists"][0].append(key)
    shared[key] = key * 2


def test_nested_proxies_work_in_processes_and_tasks(manager, pool):
    shared = manager.dict(lists=manager.list([manager.list()]))
    process = start(fill, shared, "a")
    pool.starmap(fill, [(shared, "b"), (shared, "c")])
    finish(process)
    assert sorted(shared["lists"][0]) == ["a", "b", "c"]
    assert sorted(shared.keys()) == ["a", "b", "c", "lists"]
    assert type(shared.items()) is list


def test_an_object_lives_while_its_proxy_travels_and_no_longer(manager):
    here, there = roving.Pipe()
    process = start(lambda only: there.send(only[0]), manager.list(["still here"]))
    assert here.recv() == "still here"
    finish(process)
    wait_until(lambda: manager._number_of_objects() == 0)


class Account:
    def __init__(self, balance=0):
        self.balance = balance

    def add(self, amounts):
        self.balance += sum(amounts)
        return self.balance

    def history(self):
        yield from (1, 2)

    def wait(self, path):
        wait_for_file(path)

    def where(self):
        return os.getpid(), os.environ.get("OMP_NUM_THREADS")


class Steps(BaseProxy):
    _exposed_ = ("__next__",)

    def __iter__(self):
        return self

    def __next__(self):
        return self._callmethod("__next__")


class Bank(BaseManager):
    pass


Bank.register("Account", Account, method_to_typeid={"history": "Steps"})
Bank.register("Steps", proxytype=Steps, create_method=False)


def test_custom_classes_and_proxies(pool):
    with Bank() as bank:
        account = bank.Account(10)
        assert pool.apply(lambda: account.add([5])) == 15
        assert list(account.history()) == [1, 2]
        with pytest.raises(TypeError):
            account.add(None)


def test_a_manager_is_sized_by_the_meta_of_its_classes(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    class Large(BaseManager):
        pass

    Large.register("Account", roving.meta(cpu=3)(lambda: Account()))
    with Large() as manager:
        assert manager.Account().where()[1] == "3"


def test_a_manager_with_an_address_serves_the_standard_library():
    with Bank(("127.0.0.1", 0), authkey=b"secret") as bank:
        standard = type("Standard", (multiprocessing.managers.BaseManager,), {})
        standard.register("Account")
        client = standard(bank.address, authkey=b"secret")
        client.connect()
        assert client.Account(1).add([1]) == 2


def test_a_dead_manager_is_named(manager):
    shared = manager.list()
    manager._process.kill()
    manager.join()
    with pytest.raises(
        (EOFError, BrokenPipeError), match=r"manager has ended: SyncManager-\d+ .*SIGKILL"
    ):
        shared.append(1)


def test_a_manager_that_cannot_start_says_why():
    with pytest.raises(roving.RovingError, match=r"(?s)could not start.*ZeroDivisionError"):
        Bank().start(lambda: 1 / 0)


def test_a_managers_lock_knows_when_its_holder_dies(manager, tmp_path):
    lock = manager.Lock()
    holder = start(lambda: (lock.acquire(), announce_and_block(tmp_path / "pid")))
    announced_pid(tmp_path / "pid")
    assert not lock.acquire(blocking=False)
    holder.kill()
    with pytest.raises(LockAbandoned):
        lock.acquire()


class AsyncBank(AsyncManager):
    pass


AsyncBank.register("Account", Account)


def test_async_calls_return_at_once_and_keep_their_order(tmp_path):
    with AsyncBank() as bank:
        slow, quick = bank.Account(), bank.Account(100)
        waiting, amounts, later = slow.wait(tmp_path / "go"), [], []
        for amount in (1, 2, 3):
            amounts[:] = [amount]
            later.append(slow.add(amounts))
        assert quick.add([1]).get() == 101
        with pytest.raises(multiprocessing.TimeoutError):
            waiting.get(0.01)
        (tmp_path / "go").touch()
        assert [call.get() for call in reversed(later)] == [6, 3, 1]
        with pytest.raises(TypeError):
            quick.add(None).get()
        finish(start(lambda: quick.add([1]).get()))
        assert quick.add([]).get() == 102


def test_finalizers_that_the_collector_runs_on_the_io_thread_do_not_hang_it(scripts):
    done = scripts.run("""
        import gc, roving, support
        from roving._core import loop
        class Careless:
            def __del__(self):
                self.event.set()
        if __name__ == "__main__":
            gc.disable()
            with roving.Manager() as manager:
                cycle = Careless()
                cycle.own, cycle.proxy, cycle.event = cycle, manager.list(), roving.Event()
                del cycle
                loop.call(gc.collect)
                support.wait_until(lambda: manager._number_of_objects() == 0)
    """)
    assert "not in `__del__`" in done.stderr
