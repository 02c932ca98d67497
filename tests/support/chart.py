"""Renders the chart with the real Helm."""

import subprocess

import yaml

from backstop_sandbox import tools
from deploy import render

ALERTS = render.CHART / "files" / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]


async def run(program, *arguments):
    command = [await program(), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={"HOME": "/nonexistent"}, check=False)


async def template(*flags, mode="observe"):
    usual = "--kube-version=1.34.0", "--namespace=gpu-backstop", f"--set=settings.mode={mode}"
    return await run(tools.helm, "template", "x", render.CHART, *usual, *flags)
