"""Algorithms that are not in the registry, and what every one that is must keep to."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest
from manual.reading import BLOCK
from small_runs import bits, newest_checkpoint, train

from roving import UsageError, rl
from roving._config.fields import help_of
from roving._runs import checkpoints
from roving.rl._algorithms import ALGORITHMS, extras_of, load
from roving.rl._algorithms.ppo import Ppo
from roving.rl._configure import configure
from roving.rl._train import open_folder
from roving.rl._training.training import Training

pytestmark = [pytest.mark.usefixtures("direct"), pytest.mark.usefixtures("compilation_cache")]


def example(name):
    """The source of the example that defines the class `name`."""
    project = Path(__file__).parents[2]
    manual = (project / "docs/how-to/add-an-algorithm.md").read_text()
    texts = [text for _, text in BLOCK.findall(manual)]
    texts += [path.read_text() for path in project.glob("examples/algorithms/*.py")]
    (source,) = (text for text in texts if f"class {name}(" in text)
    assert re.findall(r".*\bimport\b.*\broving\b.*|from roving\b.*", source) in (
        ["from roving import rl"],
        ["from roving import rl, runs"],
    )
    assert not re.search(r"(rl|self|model)\._", source)
    return source


@pytest.fixture
def greedy(tmp_path, monkeypatch):
    (tmp_path / "greedy_module.py").write_text(example("Greedy"))
    monkeypatch.syspath_prepend(tmp_path)
    yield load("greedy_module:Greedy")
    del sys.modules["greedy_module"]


@pytest.mark.slow
def test_the_manuals_algorithm_is_the_same_by_class_or_name_and_resumes(greedy, tmp_path):
    whole = train(greedy, "CartPole-v1", tmp_path / "whole", kept=3)
    train("greedy_module:Greedy", "CartPole-v1", tmp_path / "parts", kept=3, steps=400)
    resumed = train(greedy, "CartPole-v1", tmp_path / "parts", kept=3)
    assert bits(resumed) == bits(whole)
    observation, _ = gymnasium.make("CartPole-v1").reset(seed=0)
    assert rl.load_policy(whole.path).act(observation) == whole.policy.act(observation)


@pytest.mark.parametrize("name", ["Greedy", "ActorCritic", "Reinforce"])
@pytest.mark.slow
def test_the_manuals_algorithms_learn_with_public_names_alone(name, tmp_path, monkeypatch):
    (tmp_path / f"own_{name}.py").write_text(example(name))
    monkeypatch.syspath_prepend(tmp_path)
    options = {"steps": 100_000, "until": 200, "workers": 1, "out": tmp_path / "run"}
    # A policy that has learnt nothing gets about 10 or 20.
    assert rl.train(f"own_{name}:{name}", "CartPole-v1", **options).return_mean > 100


@pytest.mark.slow
def test_maximize_takes_it_with_its_own_settings(greedy):
    options = {"algorithm": greedy, "kept": 4, "step_size": 0.1, "workers": 1, "iterations": 60}
    best = rl.maximize(lambda x: -((x - 1) ** 2).sum(), np.zeros(2), **options)
    assert best.x == pytest.approx([1, 1], abs=0.2)


def test_its_presets_apply_and_its_settings_are_checked(greedy):
    config = configure(greedy, "CartPole-v1", {"kept": "3"})
    assert (config.settings.kept, config.settings.directions) == (3, 8)
    assert (config.algorithm, config.name) == ("greedy_module:Greedy", "Greedy-CartPole-v1-seed0")
    with pytest.raises(UsageError, match="Did you mean 'kept'"):
        configure(greedy, "CartPole-v1", {"kep": 3})


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("no_such_module:Mine", "Could not import the algorithm no_such_module:Mine"),
        ("json:Mine", "Could not import the algorithm json:Mine"),
        ("json:loads", "json:loads is not an algorithm"),
        (rl.EvolutionAlgorithm, "must define estimate_gradient"),
    ],
)
def test_what_is_not_a_whole_algorithm_is_refused(algorithm, message):
    with pytest.raises(UsageError, match=message):
        configure(algorithm, "CartPole-v1", {})


def test_an_algorithms_own_state_is_saved_by_name_and_restored(tmp_path):
    class TwoOptimizers(Ppo):
        def initial_extra(self, train_state):
            return {"temperature": self.jax_model.init(np.zeros(2, np.float32))}

        def initial_state(self):
            state = super().initial_state()
            return state._replace(extra=jax.tree.map(lambda leaf: leaf + 7, state.extra))

    config = configure(TwoOptimizers, "CartPole-v1", {}, out=tmp_path)
    algorithm = config.build()
    algorithm.attach(SimpleNamespace(workers=0))
    with open_folder(config) as folder, pytest.raises(KeyboardInterrupt):
        Training(folder, algorithm).run(None, interrupt)
    saved = checkpoints.read(newest_checkpoint(tmp_path))
    assert saved.tensors["learner.temperature.adam.mu"].tolist() == [7, 7]
    temperature = algorithm.from_checkpoint(saved).extra["temperature"]
    assert (temperature.parameters.tolist(), temperature.adam.count) == ([7, 7], 7)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_setting_has_help_and_the_registry_knows_the_extras(name):
    algorithm = load(name)
    for struct in (algorithm.Settings, algorithm.Options):
        helps = help_of(struct)
        assert [key for key in struct.__struct_fields__ if not helps.get(key)] == []
    assert ("learn" in extras_of(name)) == ("jax" in algorithm.packages)


def test_the_registry_needs_no_extra_and_loading_an_algorithm_needs_no_jax():
    script = """if True:
        import sys
        from roving.rl._algorithms import ALGORITHMS, extras_of, load
        assert extras_of("ppo") and "numpy" not in sys.modules
        assert all(load(name).Settings() for name in ALGORITHMS)
        assert "jax" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
