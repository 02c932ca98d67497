"""Runs the demo and saves what it printed as docs/demo.svg."""

from pathlib import Path

from rich.console import Console

from backstop_sandbox import demo
from bench.common import Row

# Rich's own template fetches a font from the network.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: monospace; font-size: {char_height}px; white-space: pre; }}
.{unique_id}-title {{ font-size: 18px; font-family: sans-serif; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


async def run(options):
    console = Console(record=True, width=104, highlight=False)
    await demo.run(console)
    console.save_svg(str(Path(__file__).parents[1] / "docs" / "demo.svg"), title="make demo", code_format=TEMPLATE)
    yield Row("saved", "docs/demo.svg")
