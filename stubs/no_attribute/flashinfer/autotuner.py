"""vLLM looks for this name before it reads the table."""


def autotune(*args: object, **kwargs: object) -> None:
    raise NotImplementedError("a stand-in tunes nothing")
