"""`--up --down` around a submission that is refused. The local backend stands in for hosts."""

import pytest

import roving
from roving._runs.launching import launch
from roving._runs.submission import Submission
from roving.backends._local.drivers import LocalDrivers


@pytest.fixture
def calls(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    calls = []
    refuses = {k: v for k, v in LocalDrivers.refuses.items() if k not in ("up", "down")}
    monkeypatch.setattr(LocalDrivers, "refuses", refuses)
    monkeypatch.setattr(LocalDrivers, "installs", True)
    monkeypatch.setattr(LocalDrivers, "up", lambda self: calls.append("up"))
    monkeypatch.setattr(LocalDrivers, "down", lambda self: calls.append("down"))
    return calls


@pytest.mark.pure
@pytest.mark.parametrize("down", [True, False])
@pytest.mark.parametrize("group", [{}, {"replicas": 2}], ids=["run", "group"])
def test_a_refusal_after_up_is_followed_by_down(calls, tmp_path, group, down):
    (tmp_path / "file").touch()
    with pytest.raises(roving.UsageError, match="file"):
        roving.submit("true", out="file/run", up=True, down=down, **group)
    assert calls == (["up", "down"] if down else ["up"])


@pytest.mark.one_pass
def test_the_same_command_again_leaves_a_live_run_its_hosts(calls):
    run = roving.submit("sleep 600", name="first")
    try:
        with pytest.raises(roving.UsageError, match="first is still"):
            launch(Submission(None, {"name": "first", "up": True, "down": True}, "first"), ["true"])
    finally:
        run.stop()
    assert not calls
