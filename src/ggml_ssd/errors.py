"""The error that the command line prints as one line, and other lines for the user."""

import sys


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and, where there is one, the remedy."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise UserError(complaint)


def say(message: str) -> None:
    print(f"ggml-ssd: {message}", file=sys.stderr)
