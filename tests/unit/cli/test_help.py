import re

import pytest
import typer
from typer.testing import CliRunner

from backstop_cli.main import app


def commands(group, path=()):
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_no_type_name_stands_for_a_value(path):
    text = CliRunner().invoke(app, [*path, "--help"]).stdout
    assert ("Usage:" in text, re.findall(r"<(?:bool|str|int|path|list)\b.*?>", text)) == (True, [])
