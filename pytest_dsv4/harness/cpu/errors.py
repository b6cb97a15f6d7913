"""Why a CPU cannot stand in. Neither is a target's fault."""


class Unsupported(Exception):
    """The target does something that cannot be simulated."""


class CannotRepair(Exception):
    """Triton's interpreter is off, or is not what the repairs were written for."""
