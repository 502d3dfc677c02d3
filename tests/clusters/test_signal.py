"""`--signal` on each engine, whose own ways of stopping a job differ."""

import pytest
from engines import BASE_IMAGE, CONTAINERS, REMOTE, eventually

SAVES = """
    import pathlib, signal, sys, time
    def save(number, frame):
        time.sleep(0.5)
        pathlib.Path("saved").write_text(signal.Signals(number).name)
        sys.exit()
    signal.signal(signal.SIGUSR1, save)
    print("ready")
    time.sleep(600)
"""


@pytest.mark.long
@pytest.mark.parametrize("backend", REMOTE)
def test_a_script_in_a_shell_saves_on_its_signal(user, backend):
    user.write("saves.py", SAVES)
    image = [f"--image={BASE_IMAGE}"] if backend in CONTAINERS else []
    options = f"--on={backend}", *image, "--signal=USR1", "--name=saves", "--detach"
    user("run", *options, "sh", "-c", "python3 saves.py; echo after")
    eventually(lambda: user.status("saves")["state"] == "running")
    eventually(lambda: "ready" in user("logs", "saves").stdout)
    user("stop", "saves")
    assert (user.folder / "saved").read_text() == "SIGUSR1"
