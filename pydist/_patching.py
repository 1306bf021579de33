"""Changes another library for one thread, while the process's other threads see it as it was.

Some libraries can be steered only through a global of theirs. While any thread has replaced such a
name, it holds a dispatcher, which gives each thread its own replacement, or else the original.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_lock = threading.RLock()


class _Dispatcher:
    """Stands in for a module's function or a class's attribute, and chooses a value by thread."""

    def __init__(self, owner: object, name: str) -> None:
        self.original = inspect.getattr_static(owner, name)
        self.is_inherited = name not in vars(owner)
        """Whether a base class has the original, which deleting the dispatcher then uncovers."""
        self.replacements: dict[int, Any] = {}
        """The replacement of each thread that has one, by the thread's id."""

    def _current(self) -> Any:
        return self.replacements.get(threading.get_ident(), self.original)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._current()(*arguments, **options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = self._current()
        if hasattr(type(value), "__get__"):  # A method or a property.
            return value.__get__(instance, owner)
        return value


@contextmanager
def replaced_in_this_thread(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace a function of a module, or a method, property or constant of a class.

    Calls may be nested. The original is put back when the last thread has left.
    """
    thread = threading.get_ident()
    with _lock:
        dispatcher = vars(owner).get(name)
        if not isinstance(dispatcher, _Dispatcher):
            dispatcher = _Dispatcher(owner, name)
            setattr(owner, name, dispatcher)
        is_nested = thread in dispatcher.replacements
        outer_replacement = dispatcher.replacements.get(thread)
        dispatcher.replacements[thread] = replacement
    try:
        yield
    finally:
        with _lock:
            if is_nested:
                dispatcher.replacements[thread] = outer_replacement
            else:
                del dispatcher.replacements[thread]
            if not dispatcher.replacements:
                if dispatcher.is_inherited:
                    delattr(owner, name)
                else:
                    setattr(owner, name, dispatcher.original)
