"""Why a CPU cannot stand in. Neither is a target's fault."""


class Unsupported(Exception):
    """The target does something that cannot be simulated."""


class CannotRepair(Exception):
    """Triton's interpreter is off, or is not what the repairs were written for."""


class OutOfBounds(Exception):
    """An interpreted kernel was about to reach outside its arguments."""

    def __init__(self, seen: str, argument: str, is_store: bool) -> None:
        super().__init__(seen)
        self.argument, self.is_store = argument, is_store
