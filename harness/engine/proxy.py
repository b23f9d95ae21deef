from collections.abc import Callable
from typing import Any


class Proxy:
    """Stands for an object in another process. Cast it to that object's class, and mypy checks each call."""

    def __init__(self, call: Callable[[str, tuple[Any, ...]], Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments: self._call(name, arguments)
