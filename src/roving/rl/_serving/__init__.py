"""The policy server and its client.

    client.py -> app.py -> service.py -> policies.py -> episodes.py (the step buffer) -> learner

One thread answers every call, with NumPy alone, while the main thread learns. They share only the
step buffer and the newest parameters. Clients' episodes are packed into the same grid as actors',
so a learner cannot tell them apart. Nothing is imported here, since a client needs no extra.
"""
