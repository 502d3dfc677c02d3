"""Objects whose pickle is a promise to serve its receiver, and so is never made idly."""


class Handle:
    __slots__ = ()
