"""Experiment files: Roving's own, and the ES starter's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest

from roving import rl
from roving._cli.training import config_of, provide_for, refuse_before_sending
from roving._errors import RovingError, UsageError
from roving._runs.submission import Submission
from roving.rl._experiments import SUCCESSORS, from_file, from_words

EXAMPLES = Path(__file__).parents[2] / "examples" / "experiments"
STARTER = (EXAMPLES / "swimmer-starter.json").read_text()
OWN = {
    "toml": """\
algorithm = "es"
env = "Pendulum-v1"
steps = 1e4
hidden = [4, 4]
bias = false
noise_std = 1e-3
[env_args]
g = 5e-1
""",
    "yaml": """\
algorithm: es
env: Pendulum-v1
steps: 1e4
hidden:
  - 4
  - 04
bias: off
noise_std: 1e-3
env_args:
  g: 5e-1
""",
    "json": """\
{
\t"algorithm": "es", // "a comment",
\t"env": "Pendulum-v1",
\t"steps": 1e4, /* and
\tanother */ "hidden": [4, 4,],
\t"bias": false,
\t"noise_std": 1e-3,
\t"env_args": {"g": 5e-1},
}
""",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(name, content, *assignments, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return from_file(name, options, dict(text.split("=", 1) for text in assignments))


def config(experiment):
    return config_of(experiment, False, None, None)


def roving(*arguments, before=""):
    script = f"import sys, roving._cli; {before}\nroving._cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.{}", "a", "a.txt", "a.toml"])
@pytest.mark.parametrize("kind", OWN)
def test_every_format_means_the_same_however_it_is_saved(kind, name, encoding):
    experiment = load(name.format(kind), OWN[kind].replace("\n", "\r\n").encode(encoding))
    assert (experiment.algorithm, experiment.env) == ("es", "Pendulum-v1")
    assert (experiment.name, experiment.options) == ("a-seed0", {"steps": 10_000})
    settings = {"hidden": [4, 4], "bias": False, "noise_std": 0.001, "env_args": {"g": 0.5}}
    assert experiment.settings == settings


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", " \n", "a.toml is empty"),
        ("a.yaml", "# Nothing yet\n", "holds no table"),
        ("a.json", "[1]", "holds no table"),
        ("a.h5", "\x89HDF\r\n\x1a\n\0\0", "holds no table"),
        ("a.json", "huge", "over 1 MB"),
        ("a.toml", 'algorithm = "es"\nenv = \u201cAnt-v5\u201d', "line 2: .* curly quotes"),
        ("a.yaml", "algorithm: es\nenv: \u201cAnt-v5\u201d", "line 2: .* curly quotes"),
        ("a.json", '{\n\u201cenv\u201d: "Ant-v5"}', "line 2: .* curly quotes"),
        ("a.yaml", "algorithm:\xa0es\nenv: Ant-v5", "line 1: .* no-break space"),
        ("a.yaml", "env_args:\n\tg: 1", "line 2: .* not tabs"),
        ("a.toml", "seed = 1\nbias = False", "line 2: .* small letters"),
        ("a.json", '{"seed": 1\n"env": 2}', "Expecting ',' delimiter, at line 2"),
        ("a.toml", "seed = 1\nseed = 2\n", "overwrite a value, at line 2"),
        ("a.yaml", "seed: 1\nseed: 2\nx: {seed: 3}", "line 2, one table has seed twice"),
        ("a.json", '{"seed": 1,\n"x": {"seed": 3},\n"seed": 2}', "line 3, .* seed twice"),
        ("a.yaml", "env: Ant-v5", "has no algorithm"),
        ("a.yaml", "env: Ant-v5\nalgo: es", "line 2.* Did you mean 'algorithm'"),
        ("a.yaml", "algorithm: es\nenv: Ant-v5\nname: no", "line 3: name cannot be False"),
        ("a.yaml", "algorithm: e\nenv: Ant-v5", "line 1: Unknown algorithm"),
        ("a.yaml", "algorithm: es\nenv: Antt-v5", "line 2: .* Did you mean 'Ant-v5'"),
        ("a.yaml", OWN["yaml"] + "hiden: 3", "line 11: .* Did you mean 'hidden'"),
        ("a.yaml", "# seed: 1\n" + OWN["yaml"] + "  seed: 1\nseed: -1", "line 13: seed cannot be"),
        ("a.toml", OWN["toml"].replace("1e4", "0.5"), "line 3: steps cannot be 0.5"),
        ("a.json", OWN["json"].replace("1e-3", "-1"), "line 7: noise_std cannot be -1"),
    ],
)
def test_a_wrong_file_is_refused_with_its_line_and_the_cause(name, text, message):
    with pytest.raises(UsageError, match=message) as refusal:
        config(load(name, "{}" * 2**20 if text == "huge" else text))
    assert name in str(refusal.value)


@pytest.mark.parametrize(("path", "message"), [(".", "Is a directory"), ("ars", "an environment")])
def test_what_is_no_file_is_refused(path, message):
    with pytest.raises(UsageError, match=message):
        from_file(path, {}, {})


def test_the_command_line_beats_the_file_and_the_seed_is_in_the_name():
    text = OWN["yaml"] + "name: My swing\nseed: 010\nwrappers: [{ClipReward: {max_reward: 1}}]"
    assert config(load("a.yaml", text)).name == "My-swing-seed10"
    changes = (
        "env_args.g=2",
        "env_args.a.b=[1e-2, no]",
        "wrappers.ClipReward.max_reward=0",
        "bias=yes",
        "seed=3",
        "until=5",
    )
    experiment = load("a.yaml", text, *changes, steps="7")
    assert experiment.name == "My-swing-seed3"
    assert experiment.options == {"seed": "3", "steps": "7", "until": "5"}
    assert experiment.settings["env_args"] == {"g": 2, "a": {"b": [0.01, False]}}
    assert experiment.settings["wrappers"] == [{"ClipReward": {"max_reward": 0}}]
    assert experiment.settings["bias"] == "yes"
    with pytest.raises(UsageError, match=r"^steps cannot be '0'"):
        config(load("a.yaml", text, steps="0"))
    with pytest.raises(UsageError, match=r"^a.yaml, line 9, with --set env_args.gg: "):
        config(load("a.yaml", OWN["yaml"], "env_args.gg=1"))


def test_the_starters_keys_become_settings():
    experiment = load("a.json", STARTER)
    assert (experiment.algorithm, experiment.env) == ("es", "Swimmer-v5")
    assert experiment.name == "swimmer-seed0"
    expected = {
        "directions": 20,
        "min_steps": 4000,
        "cutoff_steps": 200,
        "cutoff_share": 0.5,
        "cutoff_growth": 1.2,
        "noise_std": 0.05,
        "weight_decay": 0.001,
        "shaping": "centered_rank",
        "normalize": True,  # The preset for Swimmer has neither this nor biases.
        "bias": True,
        "normalize_episodes": 4,
        "observation_clip": 5,
        "observation_min_std": 0.1,
        "eval_every": 1,
        "eval_episodes": 2,
        "eval_alongside": True,
        "optimizer": "adam",
        "step_size": 0.03,
        "momentum": 0.9,
        "hidden": (32, 32),
        "action_bins": (-1, -0.5, 0, 0.5, 1),
    }
    made = config(experiment)
    assert {key: getattr(made.settings, key) for key in expected} == expected
    assert (made.options.snapshot_every, made.options.starter_table) == (10, True)


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        ("config.episodes_per_batch=1e3", {"directions": 500, "eval_episodes": 50}),
        ("episodes_per_batch=7", {"directions": 4, "eval_episodes": 1, "normalize_episodes": 1}),
        ("directions=3 noise_std=0.5", {"directions": 3, "noise_std": 0.5}),
        ("calc_obstat_prob=0 eval_prob=0", {"normalize": False, "eval_every": None}),
        ("episode_cutoff_mode=env_default", {"cutoff_steps": None}),
        ("return_proc_mode=sign nonlin_type=elu", {"shaping": "sign", "activation": "elu"}),
        ("ac_bins=continuous: hidden_dims=8,4", {"action_bins": (), "hidden": (8, 4)}),
        ("ac_bins=custom:-1,.1,1", {"action_bins": (-1, 0.1, 1)}),
        ("ac_noise_std=0.2 stepsize=1e-3", {"action_noise_std": 0.2, "step_size": 0.001}),
        ("beta1=.1 beta2=.2 epsilon=.3", {"momentum": 0.1, "adam_beta2": 0.2, "adam_epsilon": 0.3}),
        ("optimizer.type=sgd", {"optimizer": "sgd", "momentum": 0.9}),
        ("optimizer.type=sgd optimizer.args.momentum=0", {"momentum": 0}),
        ("optimizer=sgd momentum=0.5", {"optimizer": "sgd", "momentum": 0.5}),
        ("timesteps_per_batch=0 snapshot_freq=0", {"min_steps": None}),
    ],
)
def test_set_takes_the_starters_keys_and_rovings(assignments, expected):
    settings = config(load("a.json", STARTER, *assignments.split())).settings
    assert {key: getattr(settings, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("l2coeff", "l2coef", "line 23.* Did you mean 'l2coeff'"),
        ("exp_prefix", "hidden_dims", "line 2.* Did you mean 'policy.args.hidden_dims'"),
        ('"eval_prob": 0.1,', "", "lacks config.eval_prob"),
        ("0.001", "-1", r"line 23 \(config.l2coeff\): weight_decay cannot be -1"),
        (": 40,", ": 40.5,", "line 19 .* Give a whole number"),
        ('"eval_prob": 0.1', '"eval_prob": 3', "line 26 .* at least 0 and at most 1"),
        ("centered_rank", "centred_rank", "line 24 .* Did you mean 'centered_rank'"),
        ("200,0.5,1.2", "200", "line 21 .*LIMIT,FRACTION,GROWTH"),
        ("200,0.5,1.2", "200,5,1.2", "line 21 .* cutoff_share cannot be"),
        ("uniform:5", "uniform:1", "line 10 .* at least 2"),
        ("uniform:5", "continous:", "line 10 .* Did you mean 'continuous'"),
        ("uniform:5", "continuous:5", "line 10 .* no bins"),
        ('"ff"', '"lstm"', "line 7 .* Choose from: ff"),
        ("MujocoPolicy", "ESAtariPolicy", r"line 5 \(policy.type\)"),
        ("adam", "clipup", r"line 15 \(optimizer.type\)"),
        ("0.03}", '0.03, "momentum": 0}', "line 16: .* is for sgd"),
        ('{"stepsize": 0.03}', "0.03", "line 16: .* Give a table"),
    ],
)
def test_a_wrong_starter_file_is_refused_by_its_own_key(old, new, message):
    with pytest.raises(UsageError, match=f"^a.json.*{message}"):
        config(load("a.json", STARTER.replace(old, new)))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("type=sgd", "could mean optimizer.type or policy.type"),
        ("episodes_per_btch=4", "Did you mean 'episodes_per_batch'"),
        ("config.l2=4", "^--set config.l2: Unknown key"),
        ("stepsize=fast", "^--set stepsize: step_size cannot be 'fast'"),
        ("step_size=fast", "^--set step_size: step_size cannot be 'fast'"),
        ("config.l2coeff.x=1", "finds no table"),
    ],
)
def test_a_wrong_set_is_not_blamed_on_the_file(assignment, message):
    with pytest.raises(UsageError, match=message):
        config(load("a.json", STARTER, assignment))


def test_a_retired_id_is_replaced_in_a_file_only(caplog):
    assert load("a.yaml", "{algorithm: ars, env: RoboschoolHopper-v1}").env == "Hopper-v5"
    assert "not comparable" in caplog.text
    assert from_words("ars", "Hopper-v3", {}, {}).env == "Hopper-v3"
    assert set(SUCCESSORS.values()) <= gymnasium.registry.keys()


def test_init_from_is_beside_the_file_if_it_is_there(tmp_path):
    Path("sub").mkdir()
    text = STARTER.replace('"policy": {', '"policy": {"init_from": "old.h5",')
    assert load("sub/a.json", text).settings["init_from"] == "old.h5"
    Path("sub/old.h5").touch()
    for path in ("sub/a.json", str(tmp_path / "sub" / "a.json")):
        assert load(path, text).settings["init_from"] == "sub/old.h5"
    assert load("sub/a.json", text, "init_from=old.h5").settings["init_from"] == "old.h5"


@pytest.mark.parametrize("path", sorted(EXAMPLES.iterdir()), ids=lambda path: path.name)
def test_an_example_is_the_same_run_from_its_file_and_from_a_jobs_words(path):
    experiment = from_file(str(path), {}, {})
    *words, _, algorithm, env = experiment.words()
    options = dict(w[2:].split("=") for w in words if not w.startswith("--set="))
    changes = dict(w.split("=", 2)[1:] for w in words if w.startswith("--set="))
    here, there = config(experiment), config(from_words(algorithm, env, options, changes))
    assert (there.settings, there.options, there.budget) == (
        here.settings,
        here.options,
        here.budget,
    )


def test_a_job_gets_the_extras_and_the_snapshot_that_it_needs(tmp_path, monkeypatch):
    Path("old.h5").touch()
    experiment = load("a.json", STARTER, "init_from=old.h5", "log_to=wandb")
    provide_for(experiment, submission := Submission("docker", {}, "a"))
    assert submission.extras == {"rl", "hdf5", "wandb"}
    assert submission.settings.include == ("old.h5",)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    with pytest.raises(UsageError, match=r"will not have \.\./old\.h5"):
        provide_for(from_words("es", "", {}, {"init_from": "../old.h5"}), submission)


def test_a_replay_buffer_goes_to_the_job_only_for_resume_from():
    Path("runs/old/checkpoints/segments").mkdir(parents=True)
    policy = "runs/old/best.safetensors", "runs/old/run.json"
    for name in policy:
        Path(name).touch()
    for key, sent in {"init_from": policy, "resume_from": ("runs/old",)}.items():
        submission = Submission("docker", {}, "a")
        provide_for(from_words("dqn", "", {}, {key: "old"}), submission)
        assert submission.settings.include == sent


def test_only_a_volume_excuses_an_init_from_that_is_not_here():
    experiment = load("a.json", STARTER, "init_from=/data/old.h5")
    refuse_before_sending(experiment, False, Submission("docker", {"volume": ["v:/data"]}, "a"))
    with pytest.raises(UsageError, match="Cannot read the snapshot"):
        refuse_before_sending(experiment, False, Submission("docker", {}, "a"))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("apex", {"replay_size": "1e13"}),
        ("ppo", {"hidden": "1e6,1e6"}),
        ("es", {"hidden": "1e6,1e6", "init_from": "small"}),
    ],
)
def test_memory_is_judged_where_the_training_runs(algorithm, settings):
    env = "CartPole-v1" if algorithm == "apex" else "Pendulum-v1"
    if "init_from" in settings:
        shutil.copytree(Path(__file__).parent / "format-1/es", "small")
        settings = settings | {"hidden": "1e11"}
    experiment = from_words(algorithm, env, {}, settings)
    refuse_before_sending(experiment, False, Submission("docker", {}, "a"))
    with pytest.raises(UsageError, match="this machine has"):
        refuse_before_sending(experiment, False, Submission("local", {}, "a"))


def test_an_environment_may_need_a_package_that_only_the_job_has(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Elsewhere-v0", "only_in_the_image:Env")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    experiment = from_words("es", spec.id, {}, {})
    refuse_before_sending(experiment, False, Submission("docker", {}, "a"))
    with pytest.raises(RovingError, match="only_in_the_image"):
        refuse_before_sending(experiment, False, Submission("local", {}, "a"))


def test_a_machine_without_numpy_can_submit_a_file():
    shutil.copy(EXAMPLES / "swimmer-starter.json", "a.json")
    train = "train a.json --set l2coeff=0.25 --log-to wandb --on docker --image mine --dry-run"
    before = "sys.modules['numpy'] = sys.modules['gymnasium'] = None"
    rendered = roving(*train.split(), before=before).stdout
    for word in ("--set=weight_decay=0.25", "--set=log_to=wandb", "swimmer-seed0", "Swimmer-v5"):
        assert word in rendered


@pytest.mark.slow
def test_a_starter_file_trains_resumes_and_starts_a_sweep():
    shutil.copy(EXAMPLES / "swimmer-starter.json", "a.json")
    small = (
        "episodes_per_batch=4",
        "timesteps_per_batch=0",
        "episode_steps=10",
        "env_id=Pendulum-v0",
    )
    train = ["train", "a.json", "--workers=1", *(f"--set={text}" for text in small)]
    first = roving(*train, "--steps=1", "--json")
    assert "Pendulum-v0 is retired" in first.stderr
    table = Path("runs/swimmer-seed0/logs/table.log").read_text()
    assert json.loads(roving(*train, "--steps=100", "--json").stdout)["iteration"] > 1
    assert Path("runs/swimmer-seed0/logs/table.log").read_text().startswith(table)

    start = "--steps=1", "--set=init_from=swimmer-seed0", "--set=stepsize={lr}"
    roving("sweep", "--name=s", "--grid=lr=1e-9", "--", "roving", *train, *start)
    before, after = (rl.load_policy(f"runs/{run}") for run in ("swimmer-seed0", "s/lr=1e-9"))
    assert after.parameters == pytest.approx(before.parameters, abs=1e-6)


def test_a_short_name_is_rovings_setting_and_never_an_argument_of_the_environment():
    text = "algorithm: es\nenv: Pendulum-v1\nenv_args: {%s: 5}"
    settings = load("a.yaml", text % "noise_std", "noise_std=3").settings
    assert settings == {"env_args": {"noise_std": 5}, "noise_std": "3"}
    with pytest.raises(UsageError, match=r"Did you mean 'env_args\.g'"):
        config(load("a.yaml", text % "g", "g=3"))


def test_the_two_kinds_of_file_are_not_mistaken_for_each_other():
    with pytest.raises(UsageError, match="line 3: Unknown es setting 'policy'"):
        config(load("a.yaml", "algorithm: es\nenv: Pendulum-v1\npolicy: {hidden: [8]}"))
    with pytest.raises(UsageError, match=r"line 1: .* Give it as --steps"):
        load("a.json", STARTER.replace("{", '{"steps": 5,', 1))
    with pytest.raises(UsageError, match="use --set env=Hopper-v5"):
        from_words("a.json", "Hopper-v5", {}, {})
