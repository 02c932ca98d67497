"""Turns the output of `dcgmi diag --json` into the lines that a verification must end with."""

import msgspec

SOFTWARE = "Deployment"
"""The category of the checks that put no load on a GPU."""


class _Warning(msgspec.Struct):
    warning: str = ""


class _Result(msgspec.Struct):
    status: str
    entity_group: str = "GPU"
    entity_id: int | None = None
    gpu_id: int | str | None = None
    """DCGM 3's name for it."""
    warnings: list[_Warning] | str = ""

    @property
    def gpu(self) -> str:
        """The GPU's number, or `node` for a result that is about no single GPU."""
        number = self.gpu_id if self.entity_id is None else self.entity_id
        return str(number) if self.entity_group == "GPU" and number is not None else "node"

    @property
    def complaint(self) -> str:
        return self.warnings if isinstance(self.warnings, str) else " ".join(w.warning for w in self.warnings)


class _Test(msgspec.Struct):
    name: str = ""
    results: list[_Result] = []


class _Category(msgspec.Struct):
    category: str = ""
    tests: list[_Test] = []


class _Run(msgspec.Struct):
    test_categories: list[_Category] = []
    runtime_error: str = ""


class _Output(msgspec.Struct):
    run: _Run | None = msgspec.field(default=None, name="DCGM Diagnostic")
    older: _Run | None = msgspec.field(default=None, name="DCGM GPU Diagnostic")
    runtime_error: str = ""


def verdicts(text: str, exit_code: int) -> tuple[bool, list[str]]:
    """Whether nothing failed, and a line for each GPU. A skipped test changes no exit code, so it is no pass."""
    try:
        output = msgspec.json.decode(text, type=_Output)
    except msgspec.DecodeError as error:
        return False, [f"dcgmi exited with {exit_code}, and its output cannot be read: {error}"]
    run, passed, failed = output.run or output.older or _Run(), set[str](), dict[str, str]()
    for category, test in ((group, test) for group in run.test_categories for test in group.tests):
        for result in test.results:
            if result.status == "Fail":
                failed.setdefault(result.gpu, f"{result.gpu} Fail {test.name}: {result.complaint[:200]}")
            elif result.status == "Pass" and category.category != SOFTWARE and result.gpu != "node":
                passed.add(result.gpu)
    broke = run.runtime_error or output.runtime_error
    errors = [f"dcgmi exited with {exit_code}. {broke[:200]}".strip()] if exit_code or broke else []
    lines = [*errors, *failed.values(), *(f"{gpu} Pass" for gpu in sorted(passed - failed.keys()))]
    return bool(passed) and not (errors or failed), lines or ["dcgmi ran no test on any GPU"]
