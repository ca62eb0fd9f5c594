"""The `jaxnmt` command."""

from jaxnmt.cli.commands import app, main

__all__ = ["app", "main"]
