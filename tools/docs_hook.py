"""The MkDocs hook that writes the parts of the manual which the code already knows.

A page asks for one with a comment: `<!-- list: NAME -->` or `<!-- help: nnops COMMAND -->`.
"""

import re

from typer.testing import CliRunner

from nnops.cli.commands import app
from nnops.interop.keras.layers.base import LAYERS
from nnops.interop.onnx.importer.table import OPERATORS

LISTS = {"ONNX operators": OPERATORS, "Keras layers": LAYERS}


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"<!-- list: (.*) -->", lambda found: _list(found[1]), markdown)
    return re.sub(r"<!-- help: nnops(.*) -->", lambda found: _help(found[1].split()), markdown)


def _list(name: str) -> str:
    return ", ".join(f"`{entry}`" for entry in sorted(LISTS[name], key=str.lower)) + "."


def _help(command: list[str]) -> str:
    result = CliRunner().invoke(app, [*command, "--help"], prog_name="nnops", terminal_width=80)
    if result.exit_code:
        raise ValueError(result.output)
    return f"```text\n{result.output}```"
