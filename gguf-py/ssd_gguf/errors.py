"""The one error that this package raises for bad input."""


class ModelError(Exception):
    """A checkpoint, preset or output path cannot be used. The message names the cause, in one line."""
