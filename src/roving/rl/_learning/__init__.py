"""Learning by gradients: actors on the pool's workers, and a learner in the driver.

    ppo.py  impala.py  apex.py      the algorithms, each from top to bottom
    returns.py  losses.py           their mathematics, as pure functions
    learner.py  differentiable.py   what they share: the optimizer, normalisers and checkpoints

    model.py  distributions.py      the parameters, and what their outputs mean
    rollout.py  replay.py           what is learnt from
    actors.py  stage.py  actor.py   gathering it: the driver's side, a worker's, and one actor,
      with behaviour.py and envs.py
    settings.py  presets.py  settling.py  plan.py    all that is decided before a run

Only the first three rows import JAX, so workers and planning do without it.
"""
