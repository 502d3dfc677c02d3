"""What users of Stable-Baselines3, RLlib and CleanRL bring along, and its equivalent here.

Nothing of theirs is run as it stands, since the defaults differ and some settings have no
equivalent. It is refused with what to type instead. This module needs no extra.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from roving import UsageError
from roving.rl._algorithms import ALGORITHMS, load

# Ours, then their names for it. Where algorithms differ, the first that this one has is meant.
_SAME = {
    "learning_rate step_size": "learning_rate lr lr_schedule stepsize",
    "entropy_weight temperature": "ent_coef entropy_coeff",
    "value_weight": "vf_coef vf_loss_coeff",
    "clip": "clip_coef clip_param clip_range",
    "hidden": "fcnet_hiddens net_arch",
    "activation": "activation_fn fcnet_activation",
    "max_gradient_norm": "grad_clip max_grad_norm",
    "gae_lambda": "lambda lambda_",
    "epochs": "n_epochs num_epochs num_sgd_iter update_epochs",
    "minibatch_size": "batch_size sgd_minibatch_size",
    "batch_steps minibatch_size": "train_batch_size train_batch_size_per_learner",
    "envs": "n_envs num_envs",
    "envs_per_worker": "num_envs_per_env_runner num_envs_per_worker",
    "rollout_steps": "rollout_fragment_length",
    "normalize": "norm_obs",
    "normalize_rewards": "norm_reward",
    "normalize_advantages": "norm_adv normalize_advantage",
    "share_layers": "vf_share_layers",
    "lstm": "lstm_cell_size lstm_hidden_size",
    "max_importance": "vtrace_clip_rho_threshold",
    "queue_size": "learner_queue_size",
    "replay_size": "buffer_size capacity",
    "warmup_steps": "learning_starts num_steps_sampled_before_learning_starts",
    "target_rate": "tau",
    "initial_temperature": "initial_alpha",
    "initial_epsilon": "exploration_initial_eps start_e",
    "final_epsilon": "exploration_final_eps end_e",
    "noise_std": "delta_std noise_stdev",
    "directions": "n_delta num_rollouts",
    "best_directions": "n_top rollouts_used",
    "env_args": "env_config env_kwargs",
    "eval_every": "evaluation_interval",
    "eval_episodes": "evaluation_duration n_eval_episodes",
    "info_keys": "info_keywords",
    "--workers": "num_env_runners num_rollout_workers num_workers",
    "--steps": "n_timesteps num_env_steps_sampled_lifetime timesteps_total total_timesteps",
    "--seconds": "time_total_s",
    "--until": "episode_return_mean episode_reward_mean",
    "--gpu": "num_gpus num_gpus_per_learner",
    "--seed": "seed",
}
_OURS = {theirs: ours.split() for ours, names in _SAME.items() for theirs in names.split()}

_ADVICE = {
    "n_steps num_steps": "In ppo, set batch_steps to it times envs. Elsewhere it is rollout_steps.",
    "num_minibatches": "Set minibatch_size to batch_steps divided by it.",
    "policy": "The layers follow from the observations, or from hidden, cnn, lstm and network.",
    "policy_kwargs model model_config": "Set hidden, activation, cnn, lstm or network instead.",
    "anneal_lr": "Set anneal_steps, or give learning_rate a function of the steps.",
    "kl_coeff kl_target": "There is no KL penalty. Use target_kl, or write one as extra_loss.",
    "clip_range_vf clip_vloss vf_clip_param": "The value's loss is not clipped here. Drop it.",
    "use_sde sde_sample_freq": "The noise does not depend on the state here. Drop it.",
    "gradient_steps train_freq train_frequency": "Set updates_per_step, or in dqn replay_ratio.",
    "target_network_frequency target_network_update_freq target_update_interval": (
        "Set target_every, which counts gradient steps and not the environment's."
    ),
    "exploration_fraction": "Set epsilon_steps to it times the steps of the run.",
    "env_wrapper frame_stack": "Set wrappers, where FrameStackObservation stacks frames.",
    "observation_filter": "Observations are normalised unless normalize=false.",
    "use_lstm": "Set lstm to its size.",
    "conv_filters": "Set cnn, as in 32x8x4,64x4x2.",
    "tensorboard_log track": "Set log_to to tensorboard or wandb.",
    "cuda device": "The learner takes a GPU if JAX finds one. On a cluster, ask with --gpu.",
    "framework verbose": "It is not needed here. Drop it.",
}
_ADVICE_FOR = {theirs: advice for names, advice in _ADVICE.items() for theirs in names.split()}

_ALGORITHM_ADVICE = {
    "a2c": (
        "Use ppo with epochs=1, minibatch_size equal to batch_steps, gae_lambda=1 and "
        "normalize_advantages=false, which is its loss, with Adam."
    ),
    "a3c": "Use impala, whose actors do not wait either.",
    "pg": "Use ppo.",
    "trpo": "Use ppo with target_kl.",
    "ddppo": "Use ppo with --gpu.",
    "maskableppo": "Use ppo, which follows action masks by itself.",
    "recurrentppo ppolstm": "Use ppo with lstm=256.",
    "ddpg td3 tqc crossq": "Use sac, which also learns continuous actions from a replay.",
    "qrdqn c51 rainbow simpleq": "Use dqn.",
    "apexdqn r2d2": "Use apex.",
}


def advice_on_setting(key: str, known: Collection[str]) -> str | None:
    """Say what to use for another library's setting, if `key` is one that has a counterpart."""
    key = key.replace("-", "_")
    if ours := _equivalent(key, known):
        if ours.startswith("--"):
            return f"Did you mean {ours[2:]!r}? It is an option, and {ours} on the command line."
        halved = " It weighs half the squared error, so double Stable-Baselines3's or RLlib PPO's."
        return f"Did you mean {ours!r}?{halved if ours == 'value_weight' else ''}"
    return _ADVICE_FOR.get(key)


def refuse_algorithm(given: object) -> None:
    """Raise `UsageError` if `given` is another library's algorithm, as a name or as a class."""
    name = given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)
    if isinstance(given, str) and (name in ALGORITHMS or ":" in name):
        return
    plain = re.sub(r"[^a-z0-9]|config$", "", name.lower())
    if plain in ALGORITHMS:
        raise UsageError(f"Unknown algorithm {name!r}. Did you mean {plain!r}?")
    for names, advice in _ALGORITHM_ADVICE.items():
        if plain in names.split():
            raise UsageError(f"Roving has no {name}. {advice}")


def refuse_policy_as_environment(env: object) -> None:
    """Raise `UsageError` if a name such as MlpPolicy stands where the environment belongs."""
    if isinstance(env, str) and re.fullmatch(r"(Mlp|Cnn|MultiInput|Linear)(Lstm)?Policy", env):
        raise UsageError(
            f"{env} is Stable-Baselines3's name for a policy's layers. Give the environment in "
            f"its place. {_ADVICE_FOR['policy']}"
        )


def refuse_file(path: str, table: Mapping[str, Any], env: str | None = None) -> None:
    """Raise `UsageError`, with the nearest command, for a file of RLlib's or of RL Zoo's."""
    entries = {key: value for key, value in table.items() if isinstance(value, dict)}
    if "algorithm" in table:
        return
    for trial in (table, *entries.values()):
        config = trial["config"] if isinstance(trial.get("config"), dict) else {}
        if ("run" in trial or (config and trial is not table)) and (
            "env" in trial or "env" in config
        ):
            keys = dict(_flat({"stop": trial.get("stop"), **config}))
            named = keys.pop("env", None)
            env, theirs = env or trial.get("env") or named, str(trial.get("run") or "not named")
            raise _refusal(f"{path} is an experiment of RLlib's", theirs, env, keys)
    tasks = [key for key, value in entries.items() if value.keys() & {"n_timesteps", "policy"}]
    if tasks and len(entries) == len(table) and "config" not in table:
        what = f"{path} holds hyperparameters of RL Baselines3 Zoo"
        stem = (env or "").rpartition("-")[0]
        fitting = [task for task in tasks if task == env or task.rpartition("-")[0] == stem != ""]
        if not (fitting or (len(tasks) == 1 and env is None)):
            raise UsageError(
                f"{what}, for {', '.join(tasks[:5])}{' and more' if tasks[5:] else ''}. To see "
                f"the nearest command for one, run `roving train {path} {tasks[-1]}`."
            )
        task = env if env in tasks else (fitting or tasks)[0]
        # Zoo names the algorithm only by the file.
        raise _refusal(what, Path(path).stem, env or task, _from_zoo(entries[task]))


def _equivalent(key: str, known: Collection[str]) -> str | None:
    candidates = key, *_OURS.get(key, ())
    return next((ours for ours in candidates if ours in known or ours.startswith("--")), None)


def _flat(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if key in ("stop", "model", "replay_buffer_config"):
            yield from _flat(value) if isinstance(value, dict) else ()
        else:
            yield str(key).rpartition("/")[2], value


def _from_zoo(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what Zoo leaves unsaid, and find the layers in its Python text without running it."""
    keys = {"n_envs": 1, "normalize": False, **entry}
    keys.pop("policy", None)
    if isinstance(keys["normalize"], bool):
        keys["norm_reward"] = keys["normalize"]
    text = str(keys.get("policy_kwargs", ""))
    if sizes := re.search(r"net_arch\W.*?\[(\d[\d,\s]*)\]", text, re.DOTALL):
        keys["net_arch"] = re.findall(r"\d+", sizes[1])
    if activation := re.search(r"nn\.(ReLU|Tanh|ELU)\b", text):
        keys["activation_fn"] = activation[1].lower()
    return keys


def _refusal(what: str, theirs: str, env: object, keys: dict[str, Any]) -> UsageError:
    algorithm, lines = re.sub(r"[^a-z0-9]", "", theirs.lower()), [f"{what}, which is not run here."]
    if algorithm not in ALGORITHMS:
        try:
            refuse_algorithm(theirs)
        except UsageError as error:
            return UsageError(f"{lines[0]} {error}")
        return UsageError(
            f"{lines[0]} Its algorithm, {theirs}, is not one of {', '.join(ALGORITHMS)}."
        )
    with suppress(ImportError):  # A machine that only submits runs may lack the extra.
        words, left = _translated(algorithm, keys)
        command = shlex.join(["roving", "train", algorithm, str(env), *words])
        lines += "The nearest command is:", f"  {command}"
        if left:
            lines.append(f"It leaves out {', '.join(left)}.")
    return UsageError("\n".join([*lines, "The defaults differ too."]))


def _translated(algorithm: str, keys: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The options that mean what `keys` do, and the keys that no option stands for."""
    known, keys = load(algorithm).Settings.__struct_fields__, dict(keys)
    with suppress(KeyError, TypeError, ValueError):
        if algorithm == "ppo":
            keys["train_batch_size"] = int(float(keys["n_steps"]) * float(keys["n_envs"]))
            del keys["n_steps"]
    if keys.get("use_lstm"):
        keys.setdefault("lstm_cell_size", 256)
    else:
        keys.pop("lstm_cell_size", None)
    for idle in ("use_lstm", "framework"):
        keys.pop(idle, None)
    if keys.get("norm_reward") is False and "normalize_rewards" not in known:
        del keys["norm_reward"]
    words, left = list[str](), list[str]()
    for key, value in keys.items():
        ours, text = _equivalent(key, known), _as_text(value)
        if ours == "value_weight" and algorithm == "ppo" and text:
            text = _as_text(2 * float(text)) if text[-1].isdigit() else None
        if not ours or not text or (ours in ("--workers", "--gpu") and text == "0"):
            left.append(key)
        else:
            words += (ours, text) if ours.startswith("--") else ("--set", f"{ours}={text}")
    return words, left


def _as_text(value: object) -> str | None:
    """Write a value for `--set`. A schedule, a search or Python's text has no such form."""
    if isinstance(value, list):
        sizes = list(map(str, value))
        return (",".join(sizes) or "none") if all(map(str.isdigit, sizes)) else None
    if isinstance(value, bool) or value in ("tanh", "relu", "elu"):
        return str(value).lower()
    with suppress(TypeError, ValueError):
        return f"{float(value):.12g}"  # type: ignore[arg-type]
    return None
