"""The `distopt` command. Nothing slow is imported until a command needs it."""

import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

from distopt.errors import InputError, RunError

app = typer.Typer(
    help="Train neural networks with populations of search agents on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Run = Annotated[str, typer.Argument(help="A run's folder or URL.", metavar="RUN")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")]
Words = Annotated[list[str] | None, typer.Argument(metavar="[FILE.toml] [KEY=VALUE]...")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def train(
    words: Words = None,
    as_json: Json = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on if `out` holds the run.")] = False,
) -> None:
    """Train a model. With no arguments, a short run on the bundled sample.

    \b
    distopt train data=fashion-mnist algorithm=wolf algorithm.radius=0.5 seconds=60 out=runs/a
    distopt train run.toml refiner=adam refiner.lr=0.001

    `distopt settings` lists the keys.
    """
    _show(_command("train", "train")(words or [], resume), as_json)


@app.command()
def resume(run: Run, words: Overrides = None, as_json: Json = False) -> None:
    """Continue a run from its last checkpoint.

    The budget (a total for the whole run), population, data and hardware may change.
    """
    _show(_command("train", "resume")(run, words or []), as_json)


@app.command("eval")
def evaluate(run: Run, words: Overrides = None, as_json: Json = False) -> None:
    """Score a run's model, class by class. The keys are data, model and loss."""
    _show(_command("saved", "evaluate")(run, words or []), as_json)


@app.command()
def predict(
    run: Run,
    files: Annotated[list[str], typer.Argument(help="Images, folders, .npz or .csv files.")],
    model: Annotated[str | None, typer.Option(help="module:attribute, if not stored.")] = None,
    as_json: Json = False,
) -> None:
    """Print a run's predictions for new files, as CSV."""
    _show(_command("saved", "predict")(run, files, model), as_json)


@app.command()
def search(words: Words = None, as_json: Json = False) -> None:
    """Search hyperparameters and architectures. With no space, those of a CNN.

    \b
    distopt search data=fashion-mnist algorithm=de population=8 generations=5 out=runs/s
    """
    _show(_command("search", "search")(words or []), as_json)


@app.command()
def compare(words: Words = None, as_json: Json = False) -> None:
    """Compare algorithms over seeds on one budget, and write a report.

    \b
    distopt compare algorithms=pso,ga,pso+adam,random,gradient seeds=5 seconds=20 out=runs/c
    """
    _show(_command("compare", "compare")(words or []), as_json)


@app.command()
def algorithms(name: Annotated[str | None, typer.Argument()] = None, as_json: Json = False) -> None:
    """List the algorithms, or show one's settings, defaults, ranges and paper."""
    _show(_command("reference", "algorithms")(name), as_json)


@app.command()
def settings(as_json: Json = False) -> None:
    """List the settings of a run."""
    _show(_command("reference", "settings")(), as_json)


@app.command()
def doctor(
    words: Words = None,
    as_json: Json = False,
    test: Annotated[bool, typer.Option("--test", help="Check and time each device.")] = False,
) -> None:
    """Show what a cluster offers, and the actors and memory that a run would get.

    With --test, each device also scores the run's model, and is checked against the CPU. Any
    problem then ends the command with 1.
    """
    values, text = _command("doctor", "doctor")(words or [], test)
    _show((values, text), as_json)
    if test and values["problems"]:
        raise typer.Exit(1)


def main() -> None:
    """Exit with 2 for bad input, 1 for a failed run, and 130 or 143 after a signal."""
    warnings.showwarning = lambda message, *_, **__: print(f"Note: {message}", file=sys.stderr)
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _command(module: str, name: str) -> Callable[..., tuple[Any, str]]:
    """A command returns its result twice: as JSON values, and as text."""
    return getattr(import_module(f"distopt.cli.{module}"), name)


def _show(result: tuple[Any, str], as_json: bool) -> None:
    if as_json:
        from distopt.runs.storage import to_json

        print(to_json(result[0]).decode().rstrip())
    else:
        print(result[1])
