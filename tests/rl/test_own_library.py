"""`roving.runs` and `roving.settings`, used as their docstrings tell another library to."""

import sys
import textwrap
from pathlib import Path
from typing import Annotated

import msgspec
import pytest

import roving
from roving import runs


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


def test_a_struct_of_ones_own_is_read_from_text_and_checked():
    declaration, call = example(roving.settings).strip().split("\n\n")
    exec(declaration, names := {"msgspec": msgspec, "Annotated": Annotated, "roving": roving})
    assert eval(call, names) == names["Options"]((32, 32), 1_000_000)
    with pytest.raises(roving.settings.SettingError, match="steps cannot be '0'"):
        roving.settings.parse_struct(names["Options"], {"steps": "0"})
