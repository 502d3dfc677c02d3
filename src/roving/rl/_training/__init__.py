"""What surrounds every algorithm. It knows them only through `Algorithm`.

algorithm.py        the interface, and the configuration of a run
configure.py        from what the user asked for to that configuration
loop.py             iterating and saving, which `rl.maximize` shares
training.py         the budget, evaluation, the best policy, metrics and checkpoints
sinks.py            copies of the metrics for TensorBoard and Weights & Biases
starter_table.py    the table that OpenAI's ES starter prints
"""
