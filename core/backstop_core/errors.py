"""The error that reaches a user as one message and exit status 2."""


class BackstopError(Exception):
    """Bad input or no access. The text names the place and the cause."""
