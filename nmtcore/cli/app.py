"""The Typer application of both programs: error reporting, and flags that are generated from settings."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from nmtcore.errors import describe_error, require_local_path
from nmtcore.inference.search_options import SearchOptions

type Command = Callable[..., None]


def _flush_stdout() -> None:
    """Flush now to report a full disk. At exit, Python would print the exception and set status 120."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Discard what is still buffered.
        raise OSError(error.errno, error.strerror, "stdout") from None


def _add_io_checks(command: Command) -> Command:
    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        for argument in arguments.values():
            for value in argument if isinstance(argument, list) else [argument]:
                if isinstance(value, Path):
                    require_local_path(value)
        try:
            command(**arguments)
        finally:
            _flush_stdout()

    run_command.__annotations__ = command.__annotations__  # Since Python 3.14, `wraps` omits assigned ones.
    return run_command


class _App(typer.Typer):
    """Every command rejects a URL in a path argument, and reports a failed write to stdout."""

    def command(self, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        register = super().command(*args, **kwargs)
        return lambda command: register(_add_io_checks(command))


def create_cli_app(description: str) -> typer.Typer:
    return _App(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer, arguments: list[str] | None = None) -> None:
    """Run a command. A user error prints one message and exits with status 2."""
    try:
        app(arguments)
    except Exception as error:
        message = describe_error(error)
        if message is None:
            raise
        print(f"Error: {message}", file=sys.stderr)
        sys.exit(2)


def with_flags(flags: Mapping[str, tuple[Any, Any]]) -> Callable[[Command], Command]:
    """Replace a command's `**kwargs` with `flags`, which maps each name to its (annotation, default)."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in flags.items()
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def with_search_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Add a flag to a command for each field of SearchOptions that is not in `excluded_names`."""
    flags = {
        name: (
            Annotated[field.annotation, typer.Option(help=(field.description or "").replace("`", ""))],
            field.default,
        )
        for name, field in SearchOptions.model_fields.items()
        if name not in excluded_names
    }
    return with_flags(flags)
