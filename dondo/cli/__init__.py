"""The command line. Commands parse arguments, call the library and print; they import heavy libraries lazily."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from dondo.cli import (
    ablate,
    align,
    audit,
    demo,
    eval,
    export,
    lm,
    normalize,
    prepare,
    pseudo_label,
    publish,
    recipes,
    score,
    serve,
    train,
    transcribe,
)
from dondo.errors import DondoError, JobInterrupted

app = typer.Typer(
    help="Fine-tune, score and run w2v-BERT 2.0 speech recognisers for African languages.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in (
    demo,
    audit,
    prepare,
    align,
    pseudo_label,
    normalize,
    recipes,
    train,
    ablate,
    eval,
    score,
    transcribe,
    lm,
    export,
    serve,
    publish,
):
    app.command(module.__name__.rpartition(".")[2].replace("_", "-"))(module.command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version  # Slow to import, so not at startup.

        print(f"dondo {version('dondo')}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    from dondo.progress import LogHandler

    log = logging.getLogger("dondo")
    log.handlers, log.propagate = [LogHandler()], False
    log.setLevel(logging.INFO)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. A user error becomes one message on stderr, without a traceback."""
    # Importing torch creates a million long-lived objects, which the GC would traverse repeatedly, and again at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would write a pipe in a code page that has no ɛ or ĩ.
    try:
        app(arguments, prog_name="dondo")
    except DondoError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except JobInterrupted as stop:
        logging.getLogger("dondo").warning("%s", stop)
        sys.exit(0)  # A launcher treats any other status as a crash, and kills the processes that are still saving.
    except ModuleNotFoundError as error:  # The minimal install for ONNX inference lacks most dependencies.
        if str(error.name).startswith("dondo."):
            raise
        print(f"Error: {error}. This command needs all of dondo's dependencies: install it again.", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        print(f"Error: {error}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        sys.exit(1)
