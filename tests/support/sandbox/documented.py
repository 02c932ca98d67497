"""Runs the commands of docs/operate/install.md as they are written."""

import re

from backstop_sandbox import tools
from tests.support.project import ROOT
from tests.support.sandbox.world import call


def commands(section, page="operate/install.md"):
    text = (ROOT / "docs" / page).read_text().partition(f"# {section}\n")[2].partition("\n#")[0]
    return re.findall(r"^\$ (.*?)(?:\s+#.*)?$", text.replace("\\\n", ""), re.M)


async def run(box, section, start, more="", status=0):
    """The one command of that section that begins so, in the root of the repository."""
    [command] = [line for line in commands(section) if line.startswith(start)]
    path = f"{(await tools.helm()).parent}:{box.plane.tools.bin}:{ROOT}/.venv/bin:/usr/bin:/bin"
    command = command.replace(" | ", f" {more} | ", 1) if " | " in command else f"{command} {more}"
    return await call(box, "/bin/bash", "-o", "pipefail", "-c", f"cd {ROOT} && PATH={path} && {command}", status=status)
