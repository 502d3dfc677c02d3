"""TensorBoard and Weights & Biases, read back from their own files. wandb is always offline."""

import json
import struct
import sys
from pathlib import Path

import pytest
from support import wait_until
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from roving import log, rl
from roving._errors import MissingExtra
from roving._runs.record import Record
from roving.rl._training.sinks import TensorBoardSink, open_sinks, would_ask_for_login

RECORD = Record(name="a", command=[], code_hash="", packages={})
BOTH = "tensorboard", "wandb"


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        import wandb

        yield wandb
        wandb.teardown()


def in_tensorboard(folder, reader=None):
    reader = reader or EventAccumulator(
        f"{folder}/tensorboard", tensor_size_guidance={"scalars": 0}
    )
    reader.Reload()
    return [(e.step, float(make_ndarray(e.tensor_proto))) for e in reader.Tensors("return_mean")]


def wandb_records(path):
    """The file is LevelDB's kind of log: blocks of 32 KiB, and records that may span them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        parts += data[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(parts)
            parts = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def in_wandb(folder):
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    # wandb's own process writes it, and may not have done so when the run has finished.
    wait_until(lambda: any(r.HasField("exit") for r in wandb_records(path)), "wandb to write")
    records = list(wandb_records(path))
    assert [r.metric.step_metric for r in records if r.metric.glob_name == "*"] == ["steps"]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    return [(row["steps"], row["return_mean"]) for row in rows if "return_mean" in row]


def rows(*points):
    return [{"steps": steps, "seconds": steps, "return_mean": value} for steps, value in points]


def attempt(folder, history, later, names=BOTH):
    with open_sinks(names, folder, RECORD, rows(*history)) as log:
        for row in rows(*later):
            log(row)


def test_a_resumed_run_has_the_curve_of_its_metrics(tmp_path):
    options = {"workers": 1, "out": tmp_path, "directions": 2, "eval_episodes": 1}
    rl.train("ars", "Pendulum-v1", steps=1600, log_to=BOTH, **options)
    metrics = rl.train("ars", "Pendulum-v1", steps=3200, log_to=BOTH, **options).metrics
    expected = [(row["steps"], pytest.approx(row["return_mean"])) for row in metrics]
    assert len(expected) == 4
    assert in_tensorboard(tmp_path) == expected
    assert in_wandb(tmp_path) == expected


def test_what_a_rewind_dropped_is_gone_even_from_an_open_tensorboard(tmp_path):
    attempt(tmp_path, [], [(10, 1), (20, 2), (30, 3), (40, 4)])
    open_reader = EventAccumulator(f"{tmp_path}/tensorboard", tensor_size_guidance={"scalars": 0})
    assert len(in_tensorboard(tmp_path, open_reader)) == 4
    attempt(tmp_path, [(10, 1)], [(15, None), (25, 7)])
    assert in_tensorboard(tmp_path) == in_wandb(tmp_path) == [(10, 1), (25, 7)]
    assert in_tensorboard(tmp_path, open_reader) == [(10, 1), (25, 7)]


def test_a_fresh_run_without_sinks_removes_the_old_curves_and_nothing_else(tmp_path):
    attempt(tmp_path, [], [(10, 1)])
    (theirs := tmp_path / "tensorboard/events.out.tfevents.1.laptop").write_text(
        "another program's"
    )
    attempt(tmp_path, [], [(10, 2)], names=())
    assert [path for path in tmp_path.glob("tensorboard/*") if path.read_bytes()] == [theirs]
    assert list(tmp_path.glob("wandb/offline-run-*")) == []


def test_a_sink_that_cannot_start_warns_and_spares_the_other(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("in the way")
    attempt(tmp_path, [(10, 1)], [(20, 2), (30, 3)])
    assert caplog.text.count("Logging to tensorboard has stopped") == 1
    assert len(in_wandb(tmp_path)) == 3


def test_a_sink_that_fails_later_warns_once(tmp_path, caplog, monkeypatch):
    def disk_is_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(TensorBoardSink, "write", disk_is_full)
    attempt(tmp_path, [], [(10, 1), (20, 2)], names=["tensorboard"])
    assert caplog.text.count("has stopped: No space left on device.") == 1


def test_a_missing_package_is_refused_before_the_run_begins(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(MissingExtra, match="wandb extra"):
        rl.train("ars", "Pendulum-v1", out=tmp_path / "run", log_to=["wandb"])
    assert not (tmp_path / "run").exists()


def test_a_missing_login_is_known_without_asking(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "netrc"))
    online = {"mode": "online", "base_url": "http://127.0.0.1:1"}
    assert would_ask_for_login(offline.Settings(**online))
    assert not would_ask_for_login(offline.Settings(**online, api_key="0" * 40))
    assert not would_ask_for_login(offline.Settings(mode="offline"))
    netrc.write_text("machine another login user password none\n")
    assert would_ask_for_login(offline.Settings(**online))
    netrc.write_text("machine 127.0.0.1:1 login user password none\n")
    assert not would_ask_for_login(offline.Settings(**online))


def test_with_no_login_the_log_stays_on_disk_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("roving.rl._training.sinks.would_ask_for_login", lambda settings: True)
    attempt(tmp_path, [], [(10, 1)], names=["wandb"])
    assert f"`wandb sync {tmp_path}/wandb/offline-run-*`" in caplog.text
    assert in_wandb(tmp_path) == [(10, 1)]


def test_what_a_callback_logs_reaches_the_sinks_at_once_and_after_a_resume(tmp_path):
    def successes():
        reader = EventAccumulator(f"{tmp_path}/tensorboard", tensor_size_guidance={"scalars": 0})
        return [(e.step, make_ndarray(e.tensor_proto)) for e in reader.Reload().Tensors("success")]

    settings = {"workers": 1, "out": tmp_path, "log_to": "tensorboard", "eval_episodes": 1}
    for steps in (1, 1000):
        rows = rl.train(
            "ars", "CartPole-v1", steps=steps, callback=lambda _: log(success=0.5), **settings
        ).metrics
        assert successes() == [(row["steps"], 0.5) for row in rows]
