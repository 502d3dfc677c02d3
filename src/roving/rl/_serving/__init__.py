"""The policy server and its client. See docs/serving.md.

    client -> listener -> app -> service -> backlog -> experience -> learner

One thread answers every call, with NumPy alone, while the main thread learns. They share only the
backlog and the newest parameters. Nothing is imported here, since a client needs no extra.
"""
