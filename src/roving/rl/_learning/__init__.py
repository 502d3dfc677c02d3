"""Learning by gradients: actors on the pool's workers, and a learner in the driver.

    ppo.py  impala.py  apex.py    the algorithms, each from top to bottom
    returns.py  losses.py         their mathematics, as pure functions
    learner.py differentiable.py  what they share: the model, optimizer, normalisers and checkpoints
    rollout.py                    what they learn from
    actors.py  stage.py  actor.py gathering it: the driver's side, a worker's, and one actor

Only those in the first three rows import JAX, so workers and planning do without it.
"""
