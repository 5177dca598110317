"""The subcommands of `ggml-ssd`, one a module.

A command has a docstring, whose first line is its summary, `add_arguments(parser)` and `run(args) -> exit status`.
Every command is imported at start-up, so heavy imports go inside those. Modules named with a leading underscore are
not commands.
"""

from ggml_ssd.console import add_host_argument, positive_int, print_json

__all__ = ["add_host_argument", "positive_int", "print_json"]
