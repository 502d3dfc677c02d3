"""`roving train` and `roving eval`, as a user runs them."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import pytest
from rich.console import Console
from safetensors.numpy import load_file

from roving._cli.progress import _Display, sparkline
from roving.rl._settings import Budget

ROVING = [sys.executable, "-m", "roving"]
SETTINGS = ["--set", "directions=4", "--set", "eval_every=2", "--set", "hidden=8,8"]
TRAIN = ["train", "es", "swing:Swing-v0", "--workers", "2", "--steps", "2e3", *SETTINGS]

# While the file `hang` exists, iteration 4 never ends. Its episodes are known by their seeds.
SWING = """
import os, pathlib, time
import gymnasium
from gymnasium.envs.classic_control import PendulumEnv
from roving.rl._math.randomness import Stream, seeds

class Swing(PendulumEnv):
    def reset(self, *, seed=None, options=None):
        if seed == seeds(0, Stream.TRAINING, 4, 4)[-1] and os.path.exists("hang"):
            pathlib.Path("hanging").touch()
            time.sleep(600)
        if os.path.exists("break"):
            raise RuntimeError("the rope broke")
        if os.path.exists("talk"):
            print("A word from a worker")
        return super().reset(seed=seed)

gymnasium.register("Swing-v0", Swing, max_episode_steps=40)
# One write: an unbuffered worker that is ended inside `print` would leave half a line.
print(end="A banner, such as simulators print\\n")
"""
RUN = "runs/es-swing-Swing-v0-seed0"


def roving(folder, *arguments, command=ROVING, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    done = subprocess.run([*command, *arguments], cwd=folder, text=True, **options)
    assert "Traceback" not in done.stderr
    return done


def result(folder, *arguments):
    done = roving(folder, *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def checkpoints(folder):
    return sorted((folder / RUN / "checkpoints").glob("*.safetensors"))


def outcome(folder):
    files = [checkpoints(folder)[-1], folder / RUN / "best.safetensors"]
    tensors = [{name: t.tobytes() for name, t in load_file(file).items()} for file in files]
    lines = (folder / RUN / "metrics.jsonl").read_text().splitlines()
    return tensors, [json.loads(line) | {"seconds": None} for line in lines]


@contextmanager
def hanging_driver(folder, *more, command=(*ROVING, *TRAIN)):
    (folder / "hang").touch()
    with (folder / "stderr").open("w") as stderr:
        driver = subprocess.Popen([*command, *more], cwd=folder, stderr=stderr, process_group=0)
    try:
        while not (folder / "hanging").exists():
            assert driver.poll() is None, (folder / "stderr").read_text()
            time.sleep(0.01)
        yield driver
    finally:
        driver.kill()
        driver.wait()
        (folder / "hang").unlink()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "swing.py").write_text(SWING)
    return tmp_path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run, started by the installed script, which must find `swing` by itself."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "swing.py").write_text(SWING)
    done = roving(folder, *TRAIN, command=[Path(sys.executable).with_name("roving")])
    assert done.returncode == 0, done.stderr
    (folder / "output").write_text(done.stderr + done.stdout)
    return folder


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.mark.slow
def test_training_prints_plain_lines_then_the_return_that_eval_confirms(trained):
    output = (trained / "output").read_text()
    assert "iteration 1  steps 320" in output
    assert "\x1b" not in output
    assert f"Files: {RUN}" in output
    measured = result(trained, "eval", RUN)
    assert f"Evaluation return: {measured['return_mean']:,.1f} " in output


@pytest.mark.slow
def test_eval_takes_a_name_or_a_checkpoint_and_honours_its_flags(trained):
    best = result(trained, "eval", Path(RUN).name, "--episodes", "3")
    noisy = result(trained, "eval", RUN, "--episodes", "3", "--stochastic")
    assert (best["episodes"], best["length_mean"]) == (3, 40)
    assert best["return_mean"] != noisy["return_mean"]
    assert best["return_stderr"] == pytest.approx(best["return_std"] / 2**0.5)
    other = result(trained, "eval", RUN, "--episodes=3", "--seed=1", "--set=episode_steps=5")
    assert other["length_mean"] == 5
    assert (
        "iteration 0 on swing:Swing-v0" in roving(trained, "eval", checkpoints(trained)[0]).stdout
    )


def test_eval_falls_back_from_a_damaged_best_but_refuses_a_damaged_file(copy):
    (copy / RUN / "best.safetensors").write_bytes(b"junk")
    done = roving(copy, "eval", RUN)
    assert (done.returncode, "Falling back" in done.stderr) == (0, True)
    done = roving(copy, "eval", f"{RUN}/best.safetensors")
    assert (done.returncode, "best.safetensors is damaged" in done.stderr) == (2, True)


def test_a_terminal_gets_a_live_display(project):
    (project / "talk").touch()
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    command = [*ROVING, *TRAIN, "--name", "live", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": theirs}
    with subprocess.Popen(command, cwd=project, env=environment, **pipes) as driver:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
        os.close(ours)
        summary = json.loads(driver.stdout.read())
    assert all(part in screen.decode() for part in ("\x1b[", "steps/s", "█", "100%", "a worker"))
    assert (summary["path"], summary["steps"]) == ("runs/live", 2240)
    log = (project / "runs/live/logs/output-000001.log").read_text()
    for line in ("folder runs/live", "from a worker", "iteration 1  steps 320", "Trained for"):
        assert line in log
    assert ("\x1b" in log, log.count("folder runs/live")) == (False, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_without_waiting_for_the_iteration(number, project, trained):
    with hanging_driver(project) as driver:
        os.killpg(driver.pid, number)
        assert driver.wait(60) == 1
    said = (project / "stderr").read_text()
    assert "Saved iteration 3" in said
    assert f"Stopped by {number.name}" in said
    assert "Traceback" not in said
    assert json.loads((project / RUN / "run.json").read_text())["state"] == "stopped"
    assert f"Stopped by {number.name}" in roving(project, "logs", RUN).stdout
    assert "Resuming from iteration 3" in roving(project, *TRAIN).stderr
    assert outcome(project) == outcome(trained)
    log = roving(project, "logs", RUN).stdout
    assert ("Resuming from" in log, "Evaluation return" in log) == (True, True)
    assert "Stopped by" not in log


def test_sigterm_still_ends_a_script_once_the_checkpoint_is_written(project):
    script = "from roving import rl; rl.train('es', 'swing:Swing-v0', directions=4, workers=1)"
    with hanging_driver(project, command=[sys.executable, "-c", script]) as driver:
        driver.terminate()
        assert driver.wait(60) == -signal.SIGTERM
    assert checkpoints(project)[-1].name == "000001-000000003.safetensors"


@pytest.mark.parametrize(("seconds", "saved"), [(0, 3), (1000, 0)])
@pytest.mark.slow
def test_a_second_driver_is_refused_until_the_first_is_killed(seconds, saved, project, trained):
    with hanging_driver(project, "--set", f"checkpoint_seconds={seconds}") as driver:
        second = roving(project, *TRAIN, "--fresh")
        assert second.returncode == 2
        assert f"in use by process {driver.pid}" in second.stderr
    assert f"Resuming from iteration {saved}" in roving(project, *TRAIN).stderr
    assert outcome(project) == outcome(trained)


@pytest.mark.slow
def test_other_settings_need_fresh(copy):
    other = [*TRAIN, "--set", "noise_std=0.5", "--steps", "1"]
    done = roving(copy, *other)
    assert (done.returncode, "noise_std was 0.02 and is now 0.5" in done.stderr) == (2, True)
    assert result(copy, *other, "--fresh")["iteration"] == 1


def test_an_edited_environment_is_a_warning(copy):
    (copy / "swing.py").write_text(SWING + "# edited\n")
    done = roving(copy, *TRAIN)
    assert (done.returncode, "Warning: The code has changed" in done.stderr) == (0, True)


@pytest.mark.slow
def test_an_environment_that_raises_is_named_with_its_line(copy):
    (copy / "break").touch()
    for arguments in (["eval", RUN], [*TRAIN, "--fresh"]):
        done = roving(copy, *arguments)
        last_line = done.stderr.splitlines()[-1]
        assert done.returncode == 1
        assert last_line.startswith("Environment swing:Swing-v0 ")
        assert f"RuntimeError: the rope broke ({copy / 'swing.py'}, line 13)" in last_line


@pytest.mark.slow
def test_a_disk_that_fills_is_one_message_and_the_run_resumes(project, trained):
    def fill_the_disk():
        # Room for the first checkpoint, and not for one with the optimizer's state.
        size = checkpoints(trained)[0].stat().st_size + 200
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    done = roving(project, *TRAIN, preexec_fn=fill_the_disk)
    assert done.returncode == 1
    assert "File too large. Make room" in done.stderr.splitlines()[-1]
    assert roving(project, *TRAIN).returncode == 0
    assert outcome(project) == outcome(trained)


@pytest.mark.slow
def test_the_demos_robot_leaves_only_its_run_folder(tmp_path):
    done = roving(tmp_path, "train", "ars", "HalfCheetah-v5", "--steps=1", "--set=episode_steps=5")
    assert (done.returncode, "warning" in done.stderr.lower()) == (0, False)
    assert os.listdir(tmp_path) == ["runs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train ars CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("train es CartPole-v1 --set hiden=8", "Did you mean 'hidden'?"),
        ("train es CartPole-v1 --set hidden", "Write --set hidden=VALUE."),
        ("train es CartPole-v1 --set steps=5", "Use --steps."),
        ("train es CartPole-v1 --steps 0", "Give a whole number of at least 1."),
        ("train es CartPole-v1 --out swing.py/run", "Choose a folder that you can write"),
        ("eval nowhere", "no run or checkpoint at nowhere"),
        ("eval ~no-such-user/run", "no run or checkpoint at ~no-such-user/run"),
        ("eval .", "holds no policy"),
    ],
)
def test_a_wrong_call_is_one_line_and_status_2(arguments, message, project):
    done = roving(project, *arguments.split())
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line


def test_help_lists_the_settings_of_the_named_algorithm_with_defaults_and_meanings(project):
    (project / "own.py").write_text("""
from roving.rl._algorithms.es import Es
class Own(Es):
    class Settings(Es.Settings, frozen=True, kw_only=True):
        patience: int = 7
        'How long to wait.'
""")
    text = " ".join(roving(project, "train", "--seed", "1", "own:Own", "--help").stdout.split())
    assert "patience=7 How long to wait." in text
    assert "activation=tanh The activation function" in text
    assert "gamma=" not in text


@pytest.mark.slow
def test_without_the_extra_help_works_and_each_verb_says_what_to_install(project):
    script = "import sys; sys.modules['numpy'] = None; import roving._cli; roving._cli.main()"
    bare = [sys.executable, "-c", script]
    assert "--until" in roving(project, "train", "--help", command=bare).stdout
    for arguments in (TRAIN, ["eval", RUN]):
        done = roving(project, *arguments, command=bare)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, "pip install '.[rl]'" in line) == (1, True)
    assert "'.[rl,learn]'" in roving(project, "train", "ppo", "Ant-v5", command=bare).stderr


def test_the_sparkline_averages_a_long_run_into_its_width():
    assert sparkline([0, 0, 2, 4, 7, 7], width=3) == "▁▄█"
    assert sparkline([5], width=3) == "▁"


def test_a_narrow_terminal_shows_every_figure_in_full():
    display = _Display(Budget(steps=10**9), draw_curve=True)
    for iteration in range(100):
        display.show({"iteration": iteration, "steps": 10**8, "seconds": 5, "return_mean": -1234})
    console = Console(width=40, color_system=None)
    with console.capture() as screen:
        console.print(display)
    assert all(part in screen.get() for part in ("100,000,000", "20,000,000", "-1,234.0", "10%"))
    assert "…" not in screen.get()


def test_the_list_of_verbs_is_whole_and_imports_none_of_them(project):
    done = roving(project, "--help", command=[sys.executable, "-v", "-m", "roving"])
    assert "import 'roving._cli' " in done.stderr
    assert "import 'roving._cli." not in done.stderr
    # With a verb among the words, the list comes from the verbs themselves.
    assert done.stdout == roving(project, "--help", "ls").stdout
    assert "Did you mean 'status'?" in roving(project, "statsu").stderr


def test_the_version_is_the_packages(project):
    assert roving(project, "--version").stdout == f"roving {version('roving')}\n"


@pytest.mark.parametrize(
    ("algorithm", "theirs", "ours"),
    [("ppo", "lr", "learning_rate"), ("ars", "lr", "step_size"), ("ppo", "clip_range", "clip")],
)
def test_another_librarys_name_for_a_setting_leads_to_ours(project, algorithm, theirs, ours):
    done = roving(project, "train", algorithm, "CartPole-v1", f"--set={theirs}=0.1")
    assert f"Did you mean {ours!r}?" in done.stderr


@pytest.mark.slow
def test_a_run_in_place_of_a_file_gives_the_command_that_resumes_it(project):
    roving(project, "train", "ars", "CartPole-v1", "--steps=10", "--out=short")
    assert (
        "train ars CartPole-v1 --steps=10 --out=short" in roving(project, "train", "short").stderr
    )


@pytest.mark.slow
def test_a_learner_that_was_given_a_gpu_does_not_train_on_the_cpu(tmp_path):
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "99", "JAX_PLATFORMS": ""}
    words = "train", "ppo", "CartPole-v1", "--steps", "1", "--gpu", "1"
    done = subprocess.run(
        [*ROVING, *words], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "was given a GPU, but JAX" in done.stderr + done.stdout
    assert not list(tmp_path.glob("runs/*/checkpoints/*"))
