"""`nnops verify`: whether a file is whole, and whether this machine gives its bits."""

from pathlib import Path

from nnops.archive.reader import Reader, holds_pickle
from nnops.archive.source import Source
from nnops.archive.witness import observe
from nnops.cli import terminal
from nnops.cli.loading import silenced
from nnops.cli.terminal import Report, counted, say
from nnops.errors import ArchiveError, ArchiveNotFoundError, ArgumentError


def verify(path: Path, allow_pickle: bool) -> Report:
    """The report. A key is `None` where its check was not reached, or did not apply."""
    report: Report = {"file": str(path), "ok": False, "error": None}
    report |= {"tensors": None, "loads": None, "witness": None}
    try:
        with Source(path) as source, silenced():
            for key in source.layout:  # one at a time, so that memory holds only the largest
                source.tensor(key)
            report["tensors"] = len(source.layout)
            if allow_pickle or not holds_pickle(source.manifest):
                _check_contents(source, allow_pickle, report)
            elif source.manifest["witness"] is not None:
                raise ArgumentError(
                    f"{path} matches its checksums, but its witness would run pickled code; "
                    "pass --allow-pickle if you trust it"
                )
    except ArchiveNotFoundError:
        raise
    except ArchiveError as error:
        return report | {"error": terminal.explanation(error)}
    return report | {"ok": report["witness"] is None or report["witness"]["reproduced"]}


def _check_contents(source: Source, allow_pickle: bool, report: Report) -> None:
    with source.blamed():
        report["loads"] = False
        reader = Reader(source, allow_pickle)
        witness = reader.read(force=False, with_witness=True, with_training=True).witness
        report["loads"] = True
        if witness is not None:
            engine, digest = observe(witness.op, witness.arguments)
            report["witness"] = {
                "reproduced": digest == witness.digest,
                "op": witness.op.name,
                "saved": {"engine": witness.engine, "digest": witness.digest},
                "here": {"engine": engine, "digest": digest},
            }


def show(report: Report) -> None:
    say(f"{report['file']}: {'OK' if report['ok'] else 'FAILED'}")
    if report["tensors"] is not None:
        say(f"Checksums: the manifest and {counted(report['tensors'], 'tensor')} match")
    if report["error"]:
        terminal.note(f"error: {report['error']}")
    elif report["loads"] is None:
        say("Structure: not loaded, since it holds pickled code (see --allow-pickle)")
    elif (witness := report["witness"]) is None:
        say("Witness: none, so outputs were not checked")
    elif witness["reproduced"]:
        say(f"Witness: this machine reproduces the saved bits ({witness['here']['engine']} engine)")
    else:
        say("Witness: this machine gives OTHER bits")
        for side in ("saved", "here"):
            say(f"  {side:5} {witness[side]['digest']} ({witness[side]['engine']} engine)")
        if {witness[side]["engine"] for side in ("saved", "here")} != {"exact"}:
            say("  Only the exact engine promises the same bits on every machine.")
