"""Manifests and dumps, from files and folders."""

import graphlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from backstop_core import documents
from backstop_core.errors import BackstopError
from backstop_reconciler.cluster.inputs.collector import Collector
from backstop_reconciler.model.findings import Finding
from backstop_reconciler.model.queueing import KUEUE_GROUP

MAX_BYTES = 512 << 20
SUFFIXES = (".yaml", ".yml", ".json", "scheduler.conf")


def collect(paths: Sequence[Path], namespace: str) -> Collector:
    collector = Collector(namespace)
    for path in paths:
        for file in _files(path):
            try:
                _read(collector, file, named=file == path)
            except BackstopError as error:
                if file == path:
                    raise
                fix = "Correct it, or render it first if it is a template"
                collector.notes.append(Finding("file-unreadable", f"File {file}", str(error), fix))
    _refuse_cycles(collector)
    return collector


def _read(collector: Collector, file: Path, named: bool) -> None:
    name = "standard input" if file == Path("-") else str(file)
    text = documents.read_text(Path("/dev/stdin") if file == Path("-") else file, MAX_BYTES)
    found = documents.located(text, name)
    # An empty list from kubectl is an answer; an empty file is a mistake.
    if named and not found and "items" not in text:
        raise BackstopError(f"{name}: the file is empty")
    if file.stem == "kustomization":
        message, fix = "It is not followed, so no patch is applied", "Pipe kustomize build to doctor -f -"
        collector.notes.append(Finding("not-checked", name, message, fix))
    for place, item in found:
        collector.add(item, place)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for folder, below, names in os.walk(path):
        below[:] = sorted(name for name in below if not name.startswith("."))
        found = (Path(folder, name) for name in sorted(names) if name.lower().endswith(SUFFIXES))
        yield from (file for file in found if file.is_file() and not file.name.startswith("."))


def _refuse_cycles(collector: Collector) -> None:
    parents = {cohort.name: cohort.cohort for cohort in collector.found[KUEUE_GROUP, "Cohort"].values()}
    try:
        graphlib.TopologicalSorter({name: [parent] for name, parent in sorted(parents.items(), reverse=True)}).prepare()
    except graphlib.CycleError as error:
        ring = error.args[1][::-1]
        raise BackstopError(
            f"{collector.places['Cohort', ring[0]]}: the Cohorts form a cycle: {' -> '.join(ring)}"
        ) from error
