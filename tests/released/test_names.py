"""Every module, function, class and constant of the last release can still be imported from where it was."""

import dataclasses
import importlib
from pathlib import Path

from backstop_reconciler.model.actions import Plan

RELEASED = [line.split() for line in Path(__file__).with_name("names.txt").read_text().splitlines()]


def test_every_released_name_is_there():
    modules = {module: importlib.import_module(module) for module, *_ in RELEASED}
    assert len(modules) > 100
    assert [f"{m}.{name}" for m, *names in RELEASED for name in names if not hasattr(modules[m], name)] == []


def test_an_old_path_gives_the_very_same_class():
    assert importlib.import_module("backstop_reconciler.planning.actions").Plan is Plan
    assert dataclasses.replace(Plan(watchful=True), watchful=False).watchful is False
