class SetupError(Exception):
    """A model, setting or device that cannot be served. The message is one line, written for the user."""
