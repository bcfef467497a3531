"""The two exception types that end a command with a message instead of a traceback."""


class UserError(Exception):
    """Invalid input or configuration that the user can correct. The message names the cause and the remedy."""

    exit_code = 2


class JobError(Exception):
    """A valid request that could not be completed."""

    exit_code = 1
