"""`config check`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options
from backstop_core.text import printable

app = typer.Typer(help="Work with settings.", no_args_is_help=True)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", hidden=True)], output: options.Output = options.Format.TEXT
) -> None:
    """Validate settings, and print those that would be in force. FILE may be a ConfigMap manifest; - is stdin."""
    import yaml

    from backstop_core import documents, settings_file

    def warn(warning: str) -> None:
        print(f"gpu-backstop: warning: {printable(warning)}", file=sys.stderr)

    text = documents.read_text(options.stdin_for_dash(file))
    values = settings_file.parse(text, str(file), warn).model_dump(mode="json", by_alias=True)
    as_json = output == options.Format.JSON
    print(json.dumps(values, indent=2) if as_json else yaml.safe_dump(values, sort_keys=False).rstrip())
