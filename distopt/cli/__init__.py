"""The `distopt` command. Nothing slow is imported until a command needs it."""

import sys
import warnings
from typing import Annotated, Any

import typer

import distopt
from distopt.cli import text
from distopt.cli.words import read_words
from distopt.errors import InputError, RunError
from distopt.names import unknown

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
    from distopt.api.settings import Settings
    from distopt.api.train import finished_result
    from distopt.runs.folder import RunFolder

    given = read_words(words or [])
    checked = Settings(**given)
    if resume and not checked.out:
        raise InputError("--resume needs out=FOLDER, to know which run to go on with.")
    if resume and checked.out and RunFolder.holds_run(checked.out):
        given = {name: getattr(checked, name) for name in given if name != "out"}
        with RunFolder.open(checked.out) as folder:
            if stored := finished_result(folder, given):
                _show(text.run_summary(stored, folder.location), as_json)
                return
        result = distopt.resume(checked.out, **given)
    else:
        result = distopt.fit(**{"model": checked.model, "data": checked.data} | given)
    _show(text.run_summary(result.figures(), result.out), as_json)


@app.command()
def resume(run: Run, words: Overrides = None, as_json: Json = False) -> None:
    """Continue a run from its last checkpoint.

    The budget (a total for the whole run), population, data and hardware may change.
    """
    from distopt.runs.folder import RunFolder

    if "space" in RunFolder.open(run).read_config():
        search_command([f"out={run}", "resume=true", *(words or [])], as_json)
        return
    given = read_words(words or [], file=False)
    if "out" in given:
        raise InputError("A run is resumed in its own folder, so out cannot be set.")
    result = distopt.resume(run, **given)
    _show(text.run_summary(result.figures(), result.out), as_json)


@app.command("eval")
def evaluate(run: Run, words: Overrides = None, as_json: Json = False) -> None:
    """Score a run's model, class by class. The keys are data, model and loss."""
    given, known = read_words(words or [], file=False), ("data", "model", "loss")
    for key in given.keys() - known:
        raise unknown("setting", key, known)
    found = distopt.evaluate(run, **given)
    _show((found, text.evaluation(found)), as_json)


@app.command()
def predict(
    run: Run,
    files: Annotated[list[str], typer.Argument(help="Images, folders, .npz or .csv files.")],
    model: Annotated[str | None, typer.Option(help="module:attribute, if not stored.")] = None,
    as_json: Json = False,
) -> None:
    """Print a run's predictions for new files, as CSV."""
    rows = distopt.predict(run, files, model)
    _show(({"predictions": rows}, text.predictions(rows)), as_json)


@app.command("search")
def search_command(words: Words = None, as_json: Json = False) -> None:
    """Search hyperparameters and architectures. With no space, those of a CNN.

    \b
    distopt search data=fashion-mnist algorithm=de population=8 generations=5 out=runs/s
    """
    from distopt.cli.search import search

    _show(search(words or []), as_json)


@app.command("compare")
def compare_command(words: Words = None, as_json: Json = False) -> None:
    """Compare algorithms over seeds on one budget, and write a report.

    \b
    distopt compare algorithms=pso,ga,pso+adam,random,gradient seeds=5 seconds=20 out=runs/c
    """
    from distopt.cli.compare import compare

    _show(compare(words or []), as_json)


@app.command()
def algorithms(name: Annotated[str | None, typer.Argument()] = None, as_json: Json = False) -> None:
    """List the algorithms, or show one's settings, defaults, ranges and paper."""
    from distopt.cli import reference

    _show(reference.algorithms(name), as_json)


@app.command()
def settings(as_json: Json = False) -> None:
    """List the settings of a run."""
    from distopt.cli import reference

    _show(reference.settings(), as_json)


@app.command("doctor")
def doctor_command(
    words: Words = None,
    as_json: Json = False,
    test: Annotated[bool, typer.Option("--test", help="Check and time each device.")] = False,
) -> None:
    """Show what a cluster offers, and the actors and memory that a run would get.

    With --test, each device also scores the run's model, and is checked against the CPU. Any
    problem then ends the command with 1.
    """
    from distopt.cli.doctor import doctor

    _show(result := doctor(words or [], test), as_json)
    if test and result[0]["problems"]:
        raise typer.Exit(1)


def main() -> None:
    """Exit with 2 for bad input, 1 for a failed run, and 130 or 143 after a signal."""
    warnings.showwarning = lambda message, *_, **__: print(f"Note: {message}", file=sys.stderr)
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _show(result: tuple[Any, str], as_json: bool) -> None:
    """A command has its result twice: as JSON values, and as text."""
    if as_json:
        from distopt.runs.storage import to_json

        print(to_json(result[0]).decode().rstrip())
    else:
        print(result[1])
