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
            number = result.gpu_id if result.entity_id is None else result.entity_id
            gpu = str(number) if result.entity_group == "GPU" and number is not None else "node"
            if result.status == "Fail":
                said = (
                    result.warnings
                    if isinstance(result.warnings, str)
                    else " ".join(w.warning for w in result.warnings)
                )
                failed.setdefault(gpu, f"{gpu} Fail {test.name}: {said[:200]}")
            elif result.status == "Pass" and category.category != SOFTWARE and gpu != "node":
                passed.add(gpu)
    broke = run.runtime_error or output.runtime_error
    errors = [f"dcgmi exited with {exit_code}. {broke[:200]}".strip()] if exit_code or broke else []
    lines = [*errors, *failed.values(), *(f"{gpu} Pass" for gpu in sorted(passed - failed.keys()))]
    return bool(passed) and not (errors or failed), lines or ["dcgmi ran no test on any GPU"]
