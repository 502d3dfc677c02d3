"""Runs that take a moment, and a way to compare them."""

from safetensors.numpy import load_file

from roving import rl

SMALL = {"directions": 8, "eval_every": 2, "eval_episodes": 3, "steps": 1500, "workers": 2}


def train(algorithm, env, out, **changes):
    return rl.train(algorithm, env, out=out, **SMALL | changes)


def newest_checkpoint(folder):
    return max((folder / "checkpoints").glob("*.safetensors"))


def bits(result):
    """Everything that a run leaves, but for timings."""
    tensors = load_file(newest_checkpoint(result.path))
    return (
        {name: tensor.tobytes() for name, tensor in tensors.items()},
        [{**row, "seconds": None, "workers": None} for row in result.metrics],
        result.policy.parameters.tobytes(),
        result.return_mean,
    )
