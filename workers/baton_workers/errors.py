class SetupError(Exception):
    """A model, setting or device that cannot be served. The message is one line, written for the user."""


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
