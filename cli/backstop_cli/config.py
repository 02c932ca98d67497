"""`config check`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from backstop_cli import options

app = typer.Typer(help="Work with settings.", no_args_is_help=True)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Settings, bare or in a ConfigMap manifest.")],
    output: options.Output = options.Format.TEXT,
) -> None:
    """Validate settings, and print those that would be in force."""
    import yaml

    from backstop_core import settings_file

    values = settings_file.load(file).model_dump(mode="json", by_alias=True)
    as_json = output == options.Format.JSON
    print(json.dumps(values, indent=2) if as_json else yaml.safe_dump(values, sort_keys=False).rstrip())
