"""Environments: building them from what a user names, and stepping many at once.

environment.py   from an id or a function to an environment and its spaces
ids.py           finding an id in Gymnasium's registry or in PettingZoo's
wrappers.py      wrappers by name
batch.py         `rl.BatchEnv`, and its implementation for Gymnasium
mujoco.py        its implementation on the MuJoCo fast path
cartpole.py      its implementation on CartPole's fast path
batched.py       `rl.Batched`: a simulator that steps many environments itself
vector.py        such a simulator as a `BatchEnv`
agents.py        what is known of an environment's several agents
games.py         the `BatchEnv` of several agents
pettingzoo.py    its implementation for PettingZoo, whose rules and wrappers have their own files
boards.py        the fast path of its tic-tac-toe and Connect Four
particles.py     the fast path of two of mpe2's tasks
sample.py        an environment's first observations, and the space that suits them
errors.py        the words for the failures of the user's code
fingerprint.py   whether an environment is still the one that a run was made with
"""
