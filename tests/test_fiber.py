import pytest

import roving as fiber
from roving import _init, _messages


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _messages.notice.cache_clear()
    yield
    monkeypatch.undo()


def settings():
    return _init.load(_init.arguments)[0]


def test_a_program_written_for_fiber(scripts):
    done = scripts.run("""
        import roving as fiber
        from roving.managers import AsyncManager

        @fiber.meta(cpu=1, memory=100)
        def double(x):
            return 2 * x

        def relay(items, pipe):
            pipe.send((items.get(), fiber.config.cpu_per_job))

        class Counter:
            def step(self, x): return x + 1

        class Remote(AsyncManager):
            pass

        Remote.register("Counter", Counter)

        if __name__ == "__main__":
            fiber.init(use_push_queue=False)
            fiber.config.cpu_per_job = 2
            pool = fiber.Pool(2, error_handling=True)
            print(pool.map(double, [1, 2]))
            pool.wait_until_workers_up()
            items, (here, there) = fiber.SimpleQueue(), fiber.Pipe()
            items.put("item")
            fiber.Process(target=relay, args=(items, there)).start()
            manager = Remote()
            manager.start()
            print(here.recv(), manager.Counter().step(1).get())
            fiber.reset()
            print(fiber.config.cpu_per_job)
    """)
    assert done.stdout == "[2, 4]\n('item', 2) 2\n1\n"
    assert done.stderr.count("\n") == 1
    assert "use_push_queue has no effect in Roving" in done.stderr


@pytest.mark.no_workers
def test_each_source_of_settings_in_its_order(tmp_path, monkeypatch):
    text = "[default]\r\ndefault_backend=local\r\ncpu_per_job = 4 ; cores\r\nmem_per_job: 1000\r\n"
    (tmp_path / ".fiberconfig").write_bytes(text.encode("utf-8-sig"))
    assert (settings().workers_per_job, settings().worker_memory) == (4, 250)
    monkeypatch.setenv("FIBER_CPU_PER_JOB", "3")
    assert settings().workers_per_job == 3
    monkeypatch.setenv("ROVING_WORKERS_PER_JOB", "5")
    assert settings().workers_per_job == 5
    fiber.config.cpu_per_job = 2
    assert settings().workers_per_job == 2


@pytest.mark.no_workers
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[default]\nbakend = local", "Did you mean 'backend'"),
        ("[default]\nmem_per_job = much", "mem_per_job is 'much'"),
        ("[default]\nlog_level = lod", "Unknown log_level 'lod'"),
        ("[fiber]\nbackend = local", r"keys go under \[default\]"),
        ("backend = local", "not a valid INI file"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / ".fiberconfig").write_text(text)
    with pytest.raises(fiber.RovingError, match=message):
        fiber.init()


def test_the_log_settings_record_workers_coming_and_going(scripts, tmp_path):
    scripts.output("""
        import roving as fiber
        fiber.init(log_level="debug", log_file="fiber.log")
        process = fiber.Process(target=abs, args=(1,))
        process.start()
        process.join()
    """)
    assert "exited with status 0" in (tmp_path / "fiber.log").read_text()


def test_turning_error_handling_off_is_answered_with_a_notice(caplog):
    fiber.Pool(1, error_handling=False).terminate()
    assert "lost tasks are always run again" in caplog.text
    with pytest.raises(TypeError, match="unexpected keyword argument 'retrys'"):
        fiber.Pool(1, retrys=1)
