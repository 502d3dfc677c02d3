"""`roving.runs` and `roving.settings`, used as their docstrings tell another library to."""

import sys
import textwrap
from pathlib import Path
from typing import Annotated

import msgspec
import pytest

import roving
from roving import runs
from roving._runs import index


def example(module):
    return textwrap.dedent(module.__doc__.partition("::\n")[2])


def test_a_loop_resumes_from_its_checkpoint_and_is_found_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for end in ("4", "7"):
        exec(example(runs).replace("101", end), names := {"runs": runs, "sys": sys})
    assert names["done"] == 3
    folder = runs.find_run("count")
    assert runs.find_runs("runs") == [folder] == [Path("runs/count")]
    rows = runs.read_metrics(folder / "metrics.jsonl")
    assert [row["iteration"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert runs.best_checkpoint(folder).facts["iteration"] == 6
    assert runs.read_record(folder).state == "finished"


def test_a_run_of_a_sweep_is_found_by_the_name_in_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, project in enumerate((tmp_path, tmp_path / "other")):
        (folder := project / "runs/tuning/seed=3").mkdir(parents=True)
        facts = {"id": f"tuning{number}", "created": number, "local": str(folder), "command": []}
        index.save(index.Entry(name="tuning-3", sweep="tuning", is_local=True, **facts))
    assert runs.find_run("tuning-3") == tmp_path / "runs/tuning/seed=3"
    with pytest.raises(roving.UsageError, match="tuning-4"):
        runs.find_run("tuning-4")


def test_a_struct_of_ones_own_is_read_from_text_and_checked():
    declaration, call = example(roving.settings).strip().split("\n\n")
    exec(declaration, names := {"msgspec": msgspec, "Annotated": Annotated, "roving": roving})
    assert eval(call, names) == names["Options"]((32, 32), 1_000_000)
    with pytest.raises(roving.settings.SettingError, match="steps cannot be '0'"):
        roving.settings.parse_struct(names["Options"], {"steps": "0"})
