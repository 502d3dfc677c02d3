"""The base class that marks Roving's own shared objects."""


class Handle:
    """An object whose pickle refers to it and does not copy it, such as a lock or a pipe's end.

    Pickling one promises to serve whoever receives it, so it must not be pickled just to test it.
    """

    __slots__ = ()
