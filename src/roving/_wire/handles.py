"""Objects whose pickle is a promise to serve its receiver, and so is never made idly."""


class Handle:
    __slots__ = ()

    def _can_be_inherited(self) -> bool:
        """Whether, as a global of the script, it takes the place of the one that a worker makes."""
        return False
