"""Checks the private names that pydist uses of another library, and says which one is missing.

Each integration's `compat.py` makes a `Library`, which lists those names and the versions tested.
A name is written as a path, "module:attribute.attribute". Its last part may be an attribute that
only instances have: such a name counts as present if the code of the class or function before it
mentions it. A name that differs between the tested versions is written "newer path | older path".

There are four ways to use a name. Only the last has a default, because a lookup that guards
correctness must fail aloud when the library changes.

- `get` fetches a class or a function.
- `require` checks names once, after which hot code may read them directly.
- `read` fetches an attribute of an instance.
- `find` fetches a name that is only there for speed, or gives None.

Nothing here imports a library until one of its names is asked for.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from pydist.core.errors import PydistError


class LibraryReport(NamedTuple):
    """How an installed library compares with what pydist expects of it."""

    name: str
    version: str
    tested: str
    """The versions that pydist is tested with, as in "2.11 to 2.16"."""
    is_tested: bool
    missing: tuple[str, ...] = ()
    """The private names that some feature needs, and that this version lacks."""
    missing_for_speed: tuple[str, ...] = ()
    import_error: str | None = None
    """Why the library cannot be imported, in which case no name was checked."""

    def __str__(self) -> str:
        relation = "tested with" if self.is_tested else "untested; the tests cover"
        parts = [f"{self.name} {self.version} ({relation} {self.tested})"]
        if self.import_error:
            parts.append(f"cannot be imported: {self.import_error}")
        if self.missing:
            parts.append(f"lacks {', '.join(self.missing)}")
        if self.missing_for_speed:
            parts.append(f"is slower without {', '.join(self.missing_for_speed)}")
        return "; ".join(parts)


class Library:
    """Another library, with the private names that pydist uses of it and the versions tested.

    Args:
        name: The name under which it is installed, as in "megatron-core".
        tested: The oldest and the newest version tested. "2.16" covers 2.16.1 too.
        names: The paths of the private names that some feature needs.
        since: More such paths, by the first version that has them.
        for_speed: The paths of names without which pydist is only slower.
        module: The module to import, if it is not called `name`.
    """

    def __init__(
        self,
        name: str,
        *,
        tested: tuple[str, str],
        names: Sequence[str] = (),
        since: Mapping[str, Sequence[str]] | None = None,
        for_speed: Sequence[str] = (),
        module: str | None = None,
    ) -> None:
        self.name = name
        self._tested = tested
        self._names = tuple(names)
        self._names_since = since or {}
        self._names_for_speed = tuple(for_speed)
        self._module = module or name
        self._checked: set[str] = set()

    @cached_property
    def version(self) -> str | None:
        """The installed version, or None if no package of this name is installed."""
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return None

    def is_older_than(self, version: str) -> bool:
        """Whether the installed version is known to be older than `version`."""
        return self.version is not None and _release(self.version) < _release(version)

    def get(self, path: str) -> Any:
        """The class, function or module at `path`. Raises `PydistError` if it is missing."""
        try:
            return _resolve(path)
        except (ImportError, AttributeError) as error:
            raise self.error_for(path) from error

    def require(self, *paths: str) -> None:
        """Raise `PydistError` unless all these names exist. Each is looked for only once."""
        for path in paths:
            if path in self._checked:
                continue
            if not _exists(path):
                raise self.error_for(path)
            self._checked.add(path)

    def read(self, instance: object, attribute: str) -> Any:
        """An attribute of one of the library's objects. Raises `PydistError` if it is missing."""
        try:
            return getattr(instance, attribute)
        except AttributeError as error:
            raise self.error_for(f"{type(instance).__name__}.{attribute}") from error

    def find(self, path: str) -> Any:
        """The object at `path`, or None, for a name that is only there for speed."""
        try:
            return _resolve(path)
        except Exception:  # Whatever its module raises, there is a slower way.
            return None

    def error_for(self, path: str) -> PydistError:
        """The error that says that the installed version lacks a name."""
        installed = f"{self.name} {self.version}" if self.version else self.name
        return PydistError(
            f"{installed} lacks {_dotted(path)}, which pydist needs; "
            f"pydist is tested with {self.name} {self._tested_range}"
        )

    def report(self) -> LibraryReport | None:
        """Import the library and look for every listed name. None if it is not installed."""
        if self.version is None:
            return None
        oldest, newest = map(_release, self._tested)
        release = _release(self.version)
        is_tested = oldest <= release and release[: len(newest)] <= newest
        report = LibraryReport(self.name, self.version, self._tested_range, is_tested)

        needed = list(self._names)
        for first_version, paths in self._names_since.items():
            if not self.is_older_than(first_version):
                needed += paths
        # What a library warns of as it is imported is no part of this report.
        with warnings.catch_warnings(action="ignore"):
            try:
                importlib.import_module(self._module)
                missing = _missing(needed)
            except Exception as error:  # An import may raise anything.
                return report._replace(import_error=f"{type(error).__name__}: {error}")
            slower = [_dotted(path) for path in self._names_for_speed if self.find(path) is None]
        return report._replace(missing=missing, missing_for_speed=tuple(slower))

    @property
    def _tested_range(self) -> str:
        oldest, newest = self._tested
        return oldest if oldest == newest else f"{oldest} to {newest}"


def libraries() -> list[Library]:
    """Every `Library` that an integration's `compat.py` defines."""
    found: dict[str, Library] = {}
    for integration in pkgutil.iter_modules([str(Path(__file__).parent)]):
        module_name = f"{__package__}.{integration.name}.compat"
        if not integration.ispkg or not importlib.util.find_spec(module_name):
            continue
        for value in vars(importlib.import_module(module_name)).values():
            if isinstance(value, Library):
                found[value.name] = value
    return list(found.values())


def library_reports() -> Iterator[LibraryReport]:
    """A report on each library that is installed. The absent ones are not imported."""
    for library in libraries():
        report = library.report()
        if report is not None:
            yield report


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: (2, 11, 0) for "2.11.0.dev20260101+cu130"."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def _alternatives(path: str) -> list[str]:
    return path.split(" | ")


def _dotted(path: str) -> str:
    """A path as messages show it."""
    return _alternatives(path)[0].replace(":", ".")


def _resolve(path: str) -> Any:
    *newer_paths, oldest_path = _alternatives(path)
    for newer_path in newer_paths:
        try:
            return _resolve(newer_path)
        except (ImportError, AttributeError):
            continue
    module_name, _, attributes = oldest_path.partition(":")
    value: Any = importlib.import_module(module_name)
    for attribute in filter(None, attributes.split(".")):
        value = getattr(value, attribute)
    return value


def _missing(paths: Sequence[str]) -> tuple[str, ...]:
    return tuple(_dotted(path) for path in paths if not _exists(path))


def _exists(path: str) -> bool:
    try:
        _resolve(path)
    except (ImportError, AttributeError):
        return any(map(_is_instance_attribute, _alternatives(path)))
    return True


def _is_instance_attribute(path: str) -> bool:
    """Whether `path` is "module:owner.attribute", for a class or function that uses the name."""
    if "." not in path.partition(":")[2]:
        return False
    owner_path, _, attribute = path.rpartition(".")
    try:
        owner = _resolve(owner_path)
    except (ImportError, AttributeError):
        return False
    if not isinstance(owner, type):
        return inspect.isfunction(owner) and _mentions(inspect.unwrap(owner).__code__, attribute)
    for base in owner.__mro__:
        if attribute in inspect.get_annotations(base):
            return True
        if any(_mentions(code, attribute) for code in _code_of_methods(base)):
            return True
    return False


def _code_of_methods(owner: type) -> Iterator[CodeType]:
    for member in vars(owner).values():
        method = member.fget if isinstance(member, property) else member
        if inspect.isroutine(method):
            function = inspect.unwrap(method)
            if inspect.isfunction(function):
                yield function.__code__


def _mentions(code: CodeType, attribute: str) -> bool:
    """Whether a function, or one that is nested in it, uses an attribute of that name."""
    if attribute in code.co_names:
        return True
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return any(_mentions(function, attribute) for function in nested)
