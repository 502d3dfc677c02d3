"""Ctrl-C at a chosen point of a call."""

import inspect
import itertools
import sys


def is_interrupted(point, function, *args):
    """Raise Ctrl-C at one of the points where Python does: a function's start or a C call's end."""
    points = itertools.count()

    def profile(frame, event, arg):
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # It may only be being closed.
        if event in ("call", "c_return") and arg is not sys.setprofile and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= point, "Ctrl-C was swallowed"
    return False
