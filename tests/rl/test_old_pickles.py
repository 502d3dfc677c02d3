"""The pickles in `format-1/pickles` were written by Roving 0.1.0. Never regenerate them."""

import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from roving._runs.call import load_result

KEPT = Path(__file__).parent / "format-1/pickles"
RENAMED = {"Refusal": "EngineError"}
RECORDED = json.loads((KEPT / "actions.json").read_text())


def load(name):
    return pickle.loads((KEPT / f"{name}.pickle").read_bytes())


def actions(policy, name):
    return [policy.act(observation) for observation in RECORDED[name]["observations"]]


@pytest.mark.parametrize("name", RECORDED)
def test_an_old_policy_acts_as_it_did(name):
    assert_allclose(actions(load(name), name), RECORDED[name]["actions"], atol=1e-5)


def test_an_old_policy_for_discrete_observations_acts_as_it_did():
    policy = load("discrete")
    assert [policy.act(0), policy.act(1)] == [0.25, 0.5]


@pytest.mark.parametrize("name", RECORDED)
def test_a_new_pickle_names_one_function_and_loses_nothing(name):
    policy = load(name)
    content = pickle.dumps(policy, protocol=2)
    named = {name for op, name, _ in pickletools.genops(content) if op.name == "GLOBAL"}
    ours = {name for name in named if name.startswith(("roving", "msgspec"))}
    assert ours == {"roving.rl _restore_policy"}
    copy = pickle.loads(content)
    assert_array_equal(actions(copy, name), actions(policy, name))
    assert_array_equal(copy.action_std, policy.action_std)


def test_a_new_process_needs_no_import_to_load_either_kind(tmp_path):
    (tmp_path / "new").write_bytes(pickle.dumps(load("cnn-lstm")))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    for path in KEPT / "cnn-lstm.pickle", tmp_path / "new":
        printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
        assert printed == "<Policy 8x3x2x2 with convolutions and lstm>\n"


@pytest.mark.parametrize("path", sorted(KEPT.glob("result-*")), ids=lambda path: path.stem)
def test_the_error_of_an_old_run_is_raised_with_its_type(path):
    with pytest.raises(Exception, match=r"\w") as raised:
        load_result(path, "old")
    old = path.stem.removeprefix("result-")
    assert raised.type.__name__ == RENAMED.get(old, old), "Add its move to roving._old_names."


def test_an_old_error_loads_without_rl():
    script = (
        "import sys, pathlib; from roving._runs.call import load_result;"
        "load_result(pathlib.Path(sys.argv[1]), 'old')"
    )
    command = [sys.executable, "-c", script, KEPT / "result-ContentTooShortError.pickle"]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("urllib.error.ContentTooShortError")
