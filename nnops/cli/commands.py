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
Override = Annotated[bool, Option("--override", help="Replace DST if it exists, but never SRC.")]
Place = Annotated[
    str | None,
    Option(
        "--op",
        metavar="PLACE",
        help="Which op, if the file holds several: a place that `inspect` shows, such as models/0.",
    ),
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
    """Inspect, check, run, compare, import and convert saved models.

    The exit status is 0 for success; 1 if `verify` finds a fault, or `diff` or `import` a
    difference; and 2 for an error, such as a missing file or a wrong option.
    """


@app.command()
def inspect(
    file: File,
    variables: Annotated[
        bool, Option("--variables", help="List every variable too, with its tensor's key.")
    ] = False,
    diagram: Annotated[
        Language | None, Option(help="Print the flow of data as Mermaid or Graphviz source.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a file's ops, shapes, roles and sizes.

    Only the header is read, so a large file takes no longer, no tensor is checked and no code runs.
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
    """Check a file's checksums, its structure and its witness.

    A witness is a sample input, saved with a digest of its output. Running it shows whether this
    machine reproduces the saved bits.
    """
    from nnops.cli import verifying

    report = verifying.verify(file, allow_pickle)
    (terminal.emit if as_json else verifying.show)(report)
    raise typer.Exit(0 if report["ok"] else terminal.FAILED)


@app.command()
def run(
    file: File,
    inputs: Annotated[
        list[Path],
        Argument(metavar="INPUT", help="One .npy for each of the op's inputs, in order."),
    ],
    outputs: Annotated[
        list[Path],
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="One .npy for each output (repeat the option), or one .npz for them all, whose "
            "members have a dict's keys or are y, y_1 and so on.",
        ),
    ],
    batch_size: Annotated[
        int, Option(min=0, metavar="N", help="Rows at a time; 0 means all at once.")
    ] = 256,
    batch_axis: Annotated[
        int | None,
        Option(
            min=0,
            metavar="AXIS",
            help="The inputs' axis to cut, taken on trust. By default the op's graph tells it.",
        ),
    ] = None,
    lengths: Annotated[
        Path | None, Option(metavar="NPY", help="A .npy with each row's length, for RNNs.")
    ] = None,
    step_mask: Annotated[
        Path | None,
        Option(metavar="NPY", help="A .npy of shape [batch, time], true or 1 at each real step."),
    ] = None,
    reset_states: Annotated[
        bool, Option("--reset-states", help="Forget the state that a stateful op was saved with.")
    ] = False,
    place: Place = None,
    allow_pickle: AllowPickle = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress or summary.")] = False,
    as_json: Json = False,
) -> None:
    """Run a saved op on NumPy files, in batches and outside training."""
    from nnops.cli import running

    suffixes.check_arrays(outputs)
    given = {"lengths": lengths, "step_mask": step_mask}
    keywords = {name: path for name, path in given.items() if path}
    job = running.Job(file, inputs, outputs, keywords, batch_size, batch_axis, reset_states)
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
    """Show how two files differ.

    Structure, configs, sharing, traces and plain data are compared, and values by their bits. No
    code runs.
    """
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
        Option(
            "--constant",
            metavar="NAME=VALUE",
            help="Fix an ONNX input to a number, a list such as [1,2], or a .npy file.",
        ),
    ] = None,
    input_shapes: Annotated[
        list[str] | None,
        Option(
            "--input-shape",
            metavar="NAME=SIZES",
            help="An input's shape, with ? for any size, such as x=?,3,224,224.",
        ),
    ] = None,
    samples: Annotated[
        list[Path] | None,
        Option(
            "--sample",
            metavar="NPY",
            help="The witness; repeat it for each input. By default one is made up.",
        ),
    ] = None,
    override: Override = False,
    as_json: Json = False,
) -> None:
    """Turn a whole ONNX or Keras model into an nnops file.

    The file gets a witness (see `verify`). If ONNX Runtime or Keras is installed, the source is run
    on it too. If the model is refused or its outputs differ, nothing is written.
    """
    from nnops.cli import assignments, converting, importing
    from nnops.files import as_path

    target = converting.Target.of(destination, "nnops", override)
    suffixes.check_name(destination, "nnops")
    for given in filter(None, (source, weights, *(samples or ()))):
        target.check_apart_from(given)
    named = assignments.constants(constants or []), assignments.shapes(input_shapes or [])
    job = importing.Job(as_path(source), weights and as_path(weights), *named)
    report = importing.run(job, target.path, override, samples or [])
    (terminal.emit if as_json else importing.show)(report)
    raise typer.Exit(0 if report["ok"] else terminal.FAILED)


@app.command()
def convert(
    source: Annotated[
        Path, Argument(metavar="SRC", help="An nnops file, or another framework's RNN weights.")
    ],
    destination: Annotated[
        Path,
        Argument(
            metavar="DST",
            help="Its suffix picks the target: .nnops; .onnx; .pt, .pth or .safetensors for torch; "
            ".keras, .h5 or .hdf5 for keras; .npy for cudnn.",
        ),
    ],
    to: Annotated[
        str | None,
        Option(
            metavar="TARGET",
            help="The target, if the suffix does not tell it. nnops, onnx and saved_model take the "
            "whole op; torch, keras, keras_cudnn, tf1, cntk and cudnn take its RNN's weights.",
        ),
    ] = None,
    framework: Annotated[
        str | None, Option("--from", metavar="FRAMEWORK", help="Insist on SRC's framework.")
    ] = None,
    hints: Annotated[
        list[str] | None,
        Option(
            "--hint",
            metavar="NAME=VALUE",
            help="A hint of import_rnn, such as rnn_mode=rnn_relu. Repeat prefix for a list.",
        ),
    ] = None,
    lengths: Annotated[
        bool, Option("--lengths", help="Give an ONNX model or SavedModel a lengths input.")
    ] = False,
    step_mask: Annotated[bool, Option("--step-mask", help="Give it a step_mask input.")] = False,
    states: Annotated[
        bool, Option("--states", help="Give it inputs and outputs for RNN states.")
    ] = False,
    place: Place = None,
    override: Override = False,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> None:
    """Move RNN weights among frameworks, or export a whole model.

    Of another framework's model this takes the RNN alone, even for a target that holds whole
    models. `import` takes all of it.
    """
    from nnops.cli import converting

    target = converting.Target.of(
        destination, to, override, lengths=lengths, step_mask=step_mask, states=states
    )
    suffixes.check_name(destination, target.name)
    target.check_apart_from(source)
    op = converting.read(source, framework, hints or [], place, allow_pickle)
    target.write(op, allow_pickle)
    if as_json:
        terminal.emit({"source": str(source), "destination": str(destination), "to": target.name})
    else:
        terminal.say(target.summary(op, converting.is_foreign(source, framework)))
