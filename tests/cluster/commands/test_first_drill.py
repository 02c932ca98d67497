"""The commands of docs/first-drill.md, as they are written."""

import os
import subprocess

from tests.support.project import ROOT
from tests.support.sandbox.documented import commands

IN_THE_SECOND_TERMINAL = ("Run some jobs", "Fail a node under the guaranteed job", "Stop everything, and clean up")


def test_a_reader_gets_from_a_clone_to_a_passing_drill(tmp_path, installed):
    for name in (".venv", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    setup, start = commands("Start the sandbox", "first-drill.md")
    assert setup == "make setup"
    env = {name: value for name, value in os.environ.items() if name != "KUBECONFIG"}
    options = {"cwd": tmp_path, "env": env, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(start.split(), **options) as sandbox:
        try:
            export = next(line for line in sandbox.stdout if "export KUBECONFIG=" in line)
            script = [export, *(line for part in IN_THE_SECOND_TERMINAL for line in commands(part, "first-drill.md"))]
            env["HOME"] = str(tmp_path)
            said = subprocess.run(["bash", "-ec", "\n".join(script)], timeout=240, check=True, **options).stdout
        finally:
            sandbox.terminate()

    assert "No problem found" in said
    assert "default/training (16 GPUs of guaranteed) ran again" in said
    story = said.rpartition("Incident on node")[2]
    assert story.count("Preempted") + story.count("Parked") == 1, story
    assert "Resumed" in story
