"""One module for each command of the command line.

A module's name is the command's, and its one-line docstring is the command's help. It defines
``add_arguments(parser)`` and ``run(args)``, and is listed in `jquant.cli.COMMANDS`. For a user's
mistake, `run` raises ValueError, TypeError or OSError, which is printed with no traceback.
"""
