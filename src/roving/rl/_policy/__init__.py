"""Policies: their networks and their spaces. `rl/_policy_files.py` keeps them in checkpoints.

spaces.py          observation and action spaces
flat.py            observations into flat inputs, and flat outputs into actions
masks.py           action masks, from the environment to the outputs
normalising.py     the normaliser for observations of which some parts are images
distributions.py   sampling actions, and their log-probabilities and entropies
layers.py          `Architecture`, and the forward pass for NumPy and JAX
mlp.py             the same forward pass, made faster for MLPs
own_network.py     the user's own first layers, which own_layers.py runs with JAX
from_torch.py      tracing a PyTorch module into steps, which traced.py runs with NumPy or JAX
from_sb3.py        the policy in a model that Stable-Baselines3 saved
to_torch.py        a policy as a PyTorch module
policy.py          `rl.Policy`: an architecture and its numbers
model.py           a policy together with the value function that a learner trains
"""

from roving import _old_names

# Old pickles look for `Policy` here.
__getattr__ = _old_names.getter("rl._policy")
