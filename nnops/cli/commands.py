"""The commands and their options. Each imports its work late, so that `--help` is quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import nnops
from nnops.cli import suffixes, terminal

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[Path, Argument(metavar="FILE", help="An nnops file or folder.")]
Json = Annotated[bool, Option("--json", help="Report as JSON.")]
AllowPickle = Annotated[
    bool, Option("--allow-pickle", help="Run the file's pickled code. Only if you trust it.")
]
Place = Annotated[
    str | None,
    Option("--op", metavar="PLACE", help="Which op, if the file holds several; see `inspect`."),
]


class Language(StrEnum):
    mermaid = "mermaid"
    dot = "dot"


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"nnops {nnops.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Look into, check, run, compare, import and convert saved models.

    The exit status is 0 for success, 1 if a check or a comparison says no, and 2 for an error.
    """


@app.command()
def inspect(
    file: File,
    variables: Annotated[bool, Option("--variables", help="List every variable too.")] = False,
    diagram: Annotated[
        Language | None, Option(help="Print a diagram's source in place of the table.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a file's ops, shapes, roles and sizes.

    Only the header is read, and no code runs.
    """
    from nnops.cli import inspecting

    if diagram and as_json:
        raise typer.BadParameter("choose either --diagram or --json")
    if diagram:
        print(inspecting.draw(file, diagram.value))
    elif as_json:
        terminal.emit(inspecting.inspect(file))
    else:
        inspecting.show(inspecting.inspect(file), variables)


@app.command()
def verify(file: File, allow_pickle: AllowPickle = False, as_json: Json = False) -> None:
    """Check a file's checksums and its witness.

    A witness shows whether this machine reproduces the saved bits.
    """
    from nnops.cli import verifying

    report = verifying.verify(file, allow_pickle)
    (terminal.emit if as_json else verifying.show)(report)
    raise typer.Exit(0 if report["ok"] else terminal.FAILED)


@app.command()
def run(
    file: File,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT", help="One file for each of the op's inputs.")
    ],
    outputs: Annotated[
        list[Path],
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="One .npy for each output, or one .npz for them all.",
        ),
    ],
    batch_size: Annotated[
        int, Option(min=0, metavar="N", help="Rows at a time; 0 means all at once.")
    ] = 256,
    batch_axis: Annotated[
        int | None,
        Option(min=0, metavar="AXIS", help="The inputs' axis to cut. By default it is worked out."),
    ] = None,
    lengths: Annotated[
        Path | None, Option(metavar="NPY", help="A .npy with each row's length, for RNNs.")
    ] = None,
    reset_states: Annotated[
        bool, Option("--reset-states", help="Forget the state that a stateful op was saved with.")
    ] = False,
    place: Place = None,
    allow_pickle: AllowPickle = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress or summary.")] = False,
    as_json: Json = False,
) -> None:
    """Run a saved op on NumPy files, in batches."""
    from nnops.cli import running

    suffixes.check_arrays(outputs)
    job = running.Job(file, inputs, outputs, lengths, batch_size, batch_axis, reset_states)
    report = running.run(job, place, allow_pickle, quiet)
    if as_json:
        terminal.emit(report)
    elif not quiet:
        running.show(report)


@app.command()
def diff(
    a: Annotated[Path, Argument(metavar="A", help="An nnops file or folder.")],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
    as_json: Json = False,
) -> None:
    """Show how two files differ, in structure and in values."""
    from nnops.cli import comparing

    report = comparing.diff(a, b)
    (terminal.emit if as_json else comparing.show)(report)
    raise typer.Exit(0 if report["same"] else terminal.FAILED)


@app.command("import")
def import_model(
    source: Annotated[Path, Argument(metavar="SRC", help="An ONNX or Keras model.")],
    destination: Annotated[Path, Argument(metavar="DST", help="The nnops file to write.")],
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="The weights that go with a Keras .json.")
    ] = None,
    constants: Annotated[
        list[str] | None,
        Option("--constant", metavar="NAME=VALUE", help="Fix an input: numbers, or a .npy file."),
    ] = None,
    input_shapes: Annotated[
        list[str] | None,
        Option("--input-shape", metavar="NAME=SIZES", help="Such as x=1,?,80, with ? for any."),
    ] = None,
    samples: Annotated[
        list[Path] | None,
        Option("--sample", metavar="NPY", help="The witness, one for each input. Else made up."),
    ] = None,
    override: Annotated[bool, Option("--override", help="Replace DST if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Turn a whole ONNX or Keras model into an nnops file.

    The file gets a witness, on which it is compared with the source's runtime if that is installed.
    """
    from nnops.cli import converting, importing

    target = converting.Target.of(destination, "nnops", override, lengths=False, states=False)
    suffixes.check_name(destination, "nnops")
    for given in filter(None, (source, weights, *(samples or ()))):
        target.check_apart_from(given)
    job = importing.Job.of(source, weights, constants or [], input_shapes or [])
    report = importing.run(job, target.path, override, samples or [])
    (terminal.emit if as_json else importing.show)(report)
    raise typer.Exit(0 if report["ok"] else terminal.FAILED)


@app.command()
def convert(
    source: Annotated[
        Path, Argument(metavar="SRC", help="An nnops file, or another framework's RNN weights.")
    ],
    destination: Annotated[Path, Argument(metavar="DST", help="Its suffix picks the target.")],
    to: Annotated[
        str | None,
        Option(
            metavar="TARGET",
            help="nnops, onnx, saved_model, torch, keras, keras_cudnn, tf1, cntk or cudnn.",
        ),
    ] = None,
    framework: Annotated[
        str | None, Option("--from", metavar="FRAMEWORK", help="Insist on SRC's framework.")
    ] = None,
    hints: Annotated[
        list[str] | None,
        Option("--hint", metavar="NAME=VALUE", help="What SRC does not record, as in import_rnn."),
    ] = None,
    lengths: Annotated[
        bool, Option("--lengths", help="Give an ONNX model or SavedModel a lengths input.")
    ] = False,
    states: Annotated[
        bool, Option("--states", help="Give it inputs and outputs for RNN states.")
    ] = False,
    place: Place = None,
    override: Annotated[bool, Option("--override", help="Replace DST if it exists.")] = False,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> None:
    """Move RNN weights among frameworks, or export a whole model.

    Of another framework's model this takes the RNN alone. `import` takes all of it.
    """
    from nnops.cli import converting

    target = converting.Target.of(destination, to, override, lengths, states)
    suffixes.check_name(destination, target.name)
    target.check_apart_from(source)
    op = converting.read(source, framework, hints or [], place, allow_pickle)
    target.write(op, allow_pickle)
    if as_json:
        terminal.emit({"source": str(source), "destination": str(destination), "to": target.name})
    else:
        terminal.say(target.summary(op, converting.is_foreign(source, framework)))
