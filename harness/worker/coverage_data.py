"""Measuring the subject's code for `pytest --cov`. A worker is killed, so it saves after each piece of work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def measured(options: dict[str, Any] | None) -> Iterator[None]:
    if options is None:
        yield
        return
    import coverage

    measurement = coverage.Coverage(data_suffix=True, **options)
    measurement.set_option("run:disable_warnings", ["module-not-imported", "no-data-collected", "module-not-measured"])
    measurement.start()
    try:
        yield
    finally:
        measurement.stop()
        measurement.save()
