"""The command line: arguments in, text out."""

from mdpkit.cli.app import main

__all__ = ["main"]
