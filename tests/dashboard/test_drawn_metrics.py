"""Curves keep their spikes, follow their file, and say what they leave out."""

import math

import pytest
from dashboard.serving import append_metrics, write_run

from roving._dashboard.curves import MOST_BUCKETS, Curves
from roving._dashboard.storage import Folder

pytestmark = pytest.mark.pure


def drawn(curves, folder, seconds=math.inf):
    curves.advance(Folder(str(folder)), seconds)
    return {curve["metric"]: curve for curve in curves.drawn("step")}


def test_a_long_curve_is_a_sample_at_first_and_then_has_every_spike():
    spikes = {12_345: 900.0, 41_001: -900.0}
    folder = write_run("run", ({"step": n, "loss": spikes.get(n, n % 7)} for n in range(50_000)))
    curves = Curves()
    early = drawn(curves, folder, seconds=0)["loss"]
    assert curves.summary()["share_read"] < 1
    assert (early["x"][0], early["x"][-1], early["latest"]) == (0, 49_999, 49_999 % 7)
    loss = drawn(curves, folder)["loss"]
    assert curves.summary()["share_read"] == 1
    assert (loss["count"], loss["is_downsampled"]) == (50_000, True)
    assert len(loss["x"]) <= 2 * MOST_BUCKETS + 2
    assert spikes.items() <= dict(zip(loss["x"], loss["y"], strict=True)).items()


def test_a_curve_follows_its_file_as_it_grows_and_is_trimmed():
    folder, curves = write_run("run", [{"step": 1, "loss": 5}]), Curves()
    file = folder / "metrics.jsonl"
    first = file.read_text()
    file.write_text(first + '{"step": 2, "lo')
    assert drawn(curves, folder)["loss"]["y"] == [5]
    file.write_text(first + '{"step": 2, "loss": 4, "new": 1}\n')
    assert [curve["y"] for curve in drawn(curves, folder).values()] == [[5, 4], [1]]
    file.write_text(first)  # As on resuming from a checkpoint.
    append_metrics(folder, [{"step": 2, "loss": 3}, {"step": 3, "loss": 2}, {"step": 4, "loss": 1}])
    assert [curve["y"] for curve in drawn(curves, folder).values()] == [[5, 3, 2, 1]]
    assert curves.summary()["damaged_lines"] == 0


def test_what_cannot_be_drawn_is_counted(client):
    lines = [{"step": 1, "loss": 2, "note": "text", 'a"b': 1}, {"loss": 1}, [], {"loss": math.inf}]
    folder = write_run("run", [*lines, {"step": 4, "loss": None}])
    with open(folder / "metrics.jsonl", "a") as file:
        file.write("not JSON\n" + "[" * 5000 + "\n")
    run = client.path_of("run")
    reply = client.call(f"{run}/curves")
    loss, quoted = reply["curves"]
    assert (reply["axis"], reply["damaged_lines"], quoted["metric"]) == ("step", 3, 'a"b')
    assert (loss["y"], loss["gaps"], loss["lacks_axis"], loss["latest"]) == ([2], 2, True, None)
    assert client.call(f"{run}/curves", known=reply["version"])["curves"] is None
    assert client.call(f"{run}/curves", axis="line")["curves"][0]["y"] == [2, 1]
    assert "Did you mean" in client.call(f"{run}/curves", axis="stepz", status=400)["error"]


@pytest.mark.parametrize("steps", [[1, 2, 3], [1, 2, 1], [1, 1, 2]])
def test_a_curve_says_when_its_steps_repeat_or_go_back(steps):
    folder = write_run("run", [{"step": step, "loss": 1} for step in steps])
    assert drawn(Curves(), folder)["loss"]["doubles_back"] == (steps != [1, 2, 3])


def test_the_list_finds_the_latest_loss_behind_other_lines(client):
    write_run("run", [{"loss": 2}, {"loss": 1}, *[{"heat": 60}] * 20])
    assert client.runs()["run"]["result"]["value"] == 1
