"""The mathematics of the algorithms, as pure functions of arrays. Nothing here knows of settings.

returns.py          advantages and value targets: GAE, V-trace and n-step returns
losses.py           the losses of the gradient algorithms
search.py           the gradient estimates and the optimizers of evolution
moments.py          running means and variances
randomness.py       every random number of a run, from its seed
arrays.py           the types of arrays, and JAX imported on first use
"""
