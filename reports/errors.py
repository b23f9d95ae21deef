class UsageError(Exception):
    """The call, a file or the environment is wrong. It is shown as one line, with exit status 2."""
