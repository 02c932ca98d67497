"""Turns the output of `dcgmi diag --json` into the lines that a verification must end with."""

from typing import NamedTuple

import msgspec

SOFTWARE = "Deployment"
"""The category of the checks that put no load on a GPU."""
TEST_FAILED = 226
BROKE_OFF = frozenset({134, 137, 139, 199, 203, 205, 237, 238, 245})
"""The exit codes of a crash, a kill, and DCGM's errors for a timeout, a killed test and a GPU in trouble."""
MAX_NOTES = 4
"""A termination message holds 4 KiB, and the lines for the GPUs must fit too."""
PERSISTENCE_MODE_OFF = 29
"""DCGM 4 records this as an error, so `dcgmi` exits with a failure although the GPU is well."""


class _Warning(msgspec.Struct):
    warning: str = ""
    warnings: str = ""
    """DCGM 3's name for it in a software check."""
    error_id: int | None = None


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
        return (
            self.warnings
            if isinstance(self.warnings, str)
            else " ".join(w.warning or w.warnings for w in self.warnings)
        )

    @property
    def is_harmless(self) -> bool:
        return not isinstance(self.warnings, str) and {w.error_id for w in self.warnings} == {PERSISTENCE_MODE_OFF}


class _Test(msgspec.Struct):
    name: str = ""
    results: list[_Result | None] = []
    """DCGM 3 leaves a gap for each GPU that did not run the test."""
    test_summary: _Result | None = None
    """DCGM 4 has the errors here that belong to no GPU."""

    @property
    def all_results(self) -> list[_Result]:
        results, summary = [result for result in self.results if result], self.test_summary
        if not summary:
            return results
        is_unexplained = summary.status == "Fail" and all(result.status != "Fail" for result in results)
        return [*results, summary] if summary.warnings or is_unexplained else results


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


class _Judged(NamedTuple):
    category: str
    test: str
    result: _Result

    @property
    def line(self) -> str:
        return f"{self.result.gpu} Fail {self.test}: {self.result.complaint[:200]}"

    @property
    def note(self) -> str:
        return f"Warning from {self.test}: {self.result.complaint[:200]}"


def verdicts(text: str, exit_code: int) -> tuple[bool, list[str]]:
    """Whether nothing failed, and a line for each GPU. A skipped test changes no exit code, so it is no pass."""
    try:
        output = msgspec.json.decode(text, type=_Output)
    except msgspec.ValidationError as error:
        return False, [f"dcgmi exited with {exit_code}, and its output cannot be read: {error}"]
    except msgspec.DecodeError:
        return _without_results(exit_code, text)
    run = output.run or output.older or _Run()
    tests = ((group.category, test) for group in run.test_categories for test in group.tests)
    results = [_Judged(category, test.name, result) for category, test in tests for result in test.all_results]
    broke = run.runtime_error or output.runtime_error
    if broke and not results:
        return _without_results(exit_code, broke)
    return _of_results(results, exit_code, broke)


def _without_results(exit_code: int, said: str) -> tuple[bool, list[str]]:
    """A diagnostic that never began says nothing of the GPUs. One that broke off may have met a bad one."""
    why = " ".join(f"dcgmi exited with {exit_code}. {said[:200]}".split())
    return False, [why if exit_code in BROKE_OFF else f"node NotRun {why}"]


def _of_results(results: list[_Judged], exit_code: int, broke: str) -> tuple[bool, list[str]]:
    complaints = [j for j in results if j.result.status in ("Fail", "Warn") or j.result.warnings]
    failed = {
        j.result.gpu: j.line for j in reversed(complaints) if j.result.status == "Fail" and not j.result.is_harmless
    }
    loaded = (judged.result for judged in results if judged.category != SOFTWARE)
    passed = {result.gpu for result in loaded if result.status == "Pass"} - {"node", *failed}
    # A line that begins with a GPU's name is a verdict on that GPU, so a warning must not.
    notes = sorted({j.note for j in complaints if j.result.status == "Warn" or j.result.is_harmless})[:MAX_NOTES]
    errors = _errors(complaints, exit_code, broke)
    lines = [*errors, *notes, *sorted(failed.values()), *(f"{gpu} Pass" for gpu in sorted(passed))]
    if not (passed or failed or errors):
        return False, ["node NotRun dcgmi ran no test on any GPU"]
    return not (errors or failed), lines


def _errors(complaints: list[_Judged], exit_code: int, broke: str) -> list[str]:
    """The line on how `dcgmi` itself ended, unless that was well or only harmless complaints made it fail."""
    is_excused = exit_code == TEST_FAILED and bool(complaints) and all(j.result.is_harmless for j in complaints)
    is_bad = broke or (exit_code and not is_excused)
    return [f"dcgmi exited with {exit_code}. {broke[:200]}".strip()] if is_bad else []
