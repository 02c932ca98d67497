"""Keeps the import paths and names of earlier releases working after code has moved.

A package's table maps each old module to words separated by spaces:

    "placement.fit"                      it moved there
    "fleet.losses fleet.breaker"         it was split; of two equal names the first wins
    "recovery.affected Hit=AffectedJob"  it moved, and a name in it changed
    ""                                   it was a package, and only its modules are left
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=type[Any])


class _Finder(MetaPathFinder, Loader):
    def __init__(self, package: str, moved: Mapping[str, str]) -> None:
        self._package, self._moved = package, {f"{package}.{old}": words for old, words in moved.items()}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=not self._moved[name]) if name in self._moved else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for word in self._moved[module.__name__].split():
            old, is_renamed, new = word.partition("=")
            if is_renamed:
                names[old] = names[new]
            else:
                for name, value in vars(import_module(f"{self._package}.{word}")).items():
                    if not name.startswith("__"):
                        names.setdefault(name, value)


def keep_old_paths(package: str, moved: Mapping[str, str]) -> None:
    sys.meta_path.append(_Finder(package, moved))


def renamed_field(old: str, new: str) -> Callable[[T], T]:
    """Lets a dataclass still be built and read by a field's old name."""

    def decorate(cls: T) -> T:
        init, signature = cls.__init__, inspect.signature(cls)

        @functools.wraps(init)
        def with_old_name(self: object, *args: object, **kwargs: object) -> None:
            if old in kwargs:
                kwargs[new] = kwargs.pop(old)
            init(self, *args, **kwargs)

        parameters = [p.replace(name=old) if p.name == new else p for p in signature.parameters.values()]
        cls.__init__, cls.__signature__ = with_old_name, signature.replace(parameters=parameters)
        setattr(cls, old, property(attrgetter(new)))
        return cls

    return decorate
