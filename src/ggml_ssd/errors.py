"""The error that the command line prints as one line."""


class UserError(Exception):
    """A problem that the user can fix. Its message names the cause and, where there is one, the remedy."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise UserError(complaint)
