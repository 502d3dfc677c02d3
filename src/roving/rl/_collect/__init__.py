"""Collecting experience on workers: rollouts for learners, and whole episodes for evaluation.

rollout.py            the grid of steps that actors send to a learner
actor.py              a worker's side of collecting rollouts
collectors.py         the driver's side, synchronous or asynchronous
replay.py             the replay buffer
evaluator.py          whole episodes through Gymnasium, one at a time
mujoco_evaluator.py   the same episodes on the MuJoCo fast path, many at a time
evaluator_pool.py     an evaluator in each worker
evaluation.py         the returns that are reported, and `roving eval`
survey.py             trying an environment before it is trained on
objective.py          a worker's side of `rl.maximize`
workers.py            the pool that all of this runs on
"""
