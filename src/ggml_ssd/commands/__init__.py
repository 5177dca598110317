"""The subcommands of `ggml-ssd`, one a module.

A command has a docstring, whose first line is its summary, `add_arguments(parser)` and `run(args) -> exit status`.
Only the chosen command is imported. Modules named with a leading underscore are not commands.
"""
