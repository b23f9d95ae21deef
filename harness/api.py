"""`check_subclass`: the matrix from a test, a script or a notebook."""

import contextlib
import functools
import html
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchconform.engine.engine import Engine
from torchconform.plan import expectations
from torchconform.plan.options import DEFAULT_TIMEOUT, Isolation, all_case_files
from torchconform.plan.selection import Selection
from torchconform.reports.errors import UsageError
from torchconform.reports.files import PAGE_FILE, RESULTS_FILE, check_folder
from torchconform.reports.format.results import UNIMPORTABLE, Results
from torchconform.reports.render.terminal import summary
from torchconform.session.ledger import Ledger
from torchconform.session.runner import Pass
from torchconform.subjects import Subject


@dataclass(repr=False)
class Checked(Results):
    """Results that show as the terminal's summary, and in a notebook as the report."""

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        from torchconform.reports.render.page import as_html

        # Without the base, a link within the page would lead to the notebook's own address.
        page = as_html(self).replace("<head>", '<head><base href="about:srcdoc">', 1)
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe title="torchconform report" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def check_subclass(
    subject: Callable[..., Any] | Subject | str,
    *,
    cases: Iterable[str] = (),
    exclude: Iterable[str] = (),
    modes: Iterable[str] = (),
    dtypes: Iterable[object] = (),
    devices: Iterable[object] = (),
    uses: Iterable[str] = (),
    case_files: Iterable[str | os.PathLike[str]] = (),
    expect: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    raise_on_failure: bool = True,
) -> Checked:
    """Run the matrix on a function from a dense tensor to a subclass, a `Subject`, or a name that `run` takes.

    The keywords are the options of `torchconform run`. No file is written unless `report` names a folder.

    Raises:
        AssertionError: With the findings, if the run fails and `raise_on_failure` is on.
        UsageError: If the call is wrong, or the subject cannot be built at all.
    """
    __tracebackhide__ = True
    filters = {"case": cases, "exclude": exclude, "mode": modes, "dtype": dtypes, "device": devices, "use": uses}
    known = expectations.parse(expectations.read_text(Path(expect)), Path(expect)) if expect else []
    this_pass, ledger = Pass(all_case_files(list(map(Path, _texts(case_files)))), known, shows_progress=False), Ledger()
    if report:
        check_folder(Path(report), RESULTS_FILE, PAGE_FILE)
    with tempfile.TemporaryDirectory() as folder:
        name, sent = _name_for_workers(subject, Path(folder, "subject.pickle"))
        selection = Selection.of(subject=[name], **{key: _texts(values) for key, values in filters.items()})
        with contextlib.closing(Engine(selection, Isolation(timeout, sent_subject=sent))) as engine:
            this_pass.run(engine, ledger)
    ledger.finish(Path(report)) if report else ledger.settle()
    checked = Checked(**vars(ledger.results))
    if raise_on_failure and not checked.ok:
        raise AssertionError(f"{name} does not conform.\n\n{summary(checked)}")
    return checked


def _texts(values: Any) -> list[str]:
    """One value stands for a list of it, and torch.float32 for its name."""
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return [str(value).removeprefix("torch.") for value in ([values] if is_one else values)]


def _name_for_workers(subject: Any, path: Path) -> tuple[str, Path | None]:
    """A name by which they can import it. Otherwise it is written to `path`, which is returned too."""
    if isinstance(subject, str):
        return subject, None
    if not (callable(subject) or isinstance(subject, Subject)):
        raise UsageError(f"the subject is a {type(subject).__name__}: it must be a function or a Subject")
    function = subject.convert or subject.build if isinstance(subject, Subject) else subject
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    names = [name for name, value in getattr(module, "__dict__", {}).items() if value is subject]
    with contextlib.suppress(AttributeError):
        names += [subject.__qualname__] * (
            functools.reduce(getattr, subject.__qualname__.split("."), module) == subject
        )
    from torchconform.trial.sending import refuse_stranded_handlers, send

    hidden = module if module and module.__name__ != "__main__" and not _can_be_imported(module) else None
    refuse_stranded_handlers({"__main__", hidden.__name__ if hidden else "__main__"})
    if names and module and module.__name__ != "__main__" and not hidden:
        return f"{module.__name__}:{names[0]}", None
    name = names[0].replace(".", "_") if names else "subject"
    send(subject, name, path, hidden)
    return UNIMPORTABLE + name, path


def _can_be_imported(module: Any) -> bool:
    """pytest can load a test's module from a folder that is not on the path."""
    top = module.__name__.partition(".")[0]
    return any(finder.find_spec(top, None) for finder in sys.meta_path if "pytest" not in type(finder).__module__)
