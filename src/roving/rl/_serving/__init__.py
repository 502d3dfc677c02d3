"""The policy server and its client. See docs/serving.md.

    client.py -> app.py -> service.py -> experience.py -> episodes.py (the step buffer) -> learner

One thread answers every call, with NumPy alone, while the main thread learns. They share only the
step buffer and the newest parameters. Nothing is imported here, since a client needs no extra.
"""
