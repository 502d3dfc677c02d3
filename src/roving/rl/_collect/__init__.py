"""Whole episodes of a policy, for evolution and for every evaluation.

trials.py  episodes.py      what is asked for, and what comes back
player.py                   one episode at a time, through Gymnasium
tuned.py                    the same bits, many at a time, straight through MuJoCo,
  with networks.py, simulations.py and mujoco_tasks.py
players.py  probe.py        a player in each worker, and finding out which kind it can be
evaluation.py               the returns that are reported
"""
