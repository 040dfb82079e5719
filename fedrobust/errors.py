"""The one exception that users are meant to see."""


class FedRobustError(ValueError):
    """Bad input, or a run that cannot go on. The message names the file or key and the cause."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise FedRobustError(message)
