"""The process that cells are forked from. It pays for imports and first compiles once, and runs no case itself."""

import contextlib
import errno
import gc
import importlib
import os
import platform
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from torchconform import toolchain
from torchconform.blame import first_wrong_call
from torchconform.cache import cache_folder
from torchconform.catalog import Case, Settings, cases_in
from torchconform.control import CONTROLS, Wrapper
from torchconform.isolation import Child, Died, isolated, on_ranks
from torchconform.judge import Judge
from torchconform.loading import describe_error, installed_version, load_subject, try_subject
from torchconform.modes import OTHER_COMPILERS, check_mode, compiler_for
from torchconform.observer import canary
from torchconform.reports.errors import UsageError
from torchconform.reports.results import CellId, CellResult
from torchconform.selection import Offer, Selection
from torchconform.subjects import BUILT_IN
from torchconform.trial import Problem, Trial, run_trial

# Setting up is not a cell, so --timeout does not apply to it.
_SETUP_SECONDS = 900


class Runner:
    def __init__(self, selection: Selection, timeout: float) -> None:
        self.selection, self.timeout = selection, timeout
        self.offer = Offer(["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"], {})
        # Compiling, and importing some packages, starts CUDA where there is one, and CUDA does not survive a fork.
        self._may_warm_up = "cuda" not in self.offer.devices
        self._warm: set[str] = set()
        self._cleanup = contextlib.ExitStack()
        self.problems: list[str] = []
        self.environment = {
            "torch": str(torch.__version__),
            "torch_git": torch.version.git_version,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        }

    def prepare(self) -> None:
        """Check the subjects, the modes and the compiler, or raise `UsageError`."""
        toolchain.use_kernel_cache()
        if "inductor" in self.selection.modes and "cpu" in (self.selection.devices or self.offer.devices):
            self.environment["compiler"] = toolchain.cpp_compiler()
            if not toolchain.is_ready():
                # The other modes' cells run meanwhile.
                log = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "toolchain.log")
                self._cleanup.callback(Child(toolchain.get_ready, _SETUP_SECONDS, log).stop)
        self.check_selection()
        # What is warmed up now is shared by every worker.
        for mode in self.selection.modes:
            if mode != "inductor" or "compiler" not in self.environment or toolchain.is_ready():
                self.warm_up(mode)

    def check_selection(self) -> None:
        for name in self.selection.subjects:
            self._prepare_subject(name)
        for mode in self.selection.modes:
            check_mode(mode)

    def close(self) -> None:
        self._cleanup.close()

    def _prepare_subject(self, name: str) -> None:
        if self._missing_package(name):
            return
        # A built-in subject imports its package when it is first built, and can be trusted with that.
        in_process = self._may_warm_up and name in BUILT_IN
        if self._may_warm_up:
            load_subject(name)
        try:
            found = try_subject(name) if in_process else isolated(lambda: try_subject(name), _SETUP_SECONDS)
        except Died as died:
            raise UsageError(f"the subject {name} cannot be built: {died}") from died
        if isinstance(found, UsageError):
            raise found
        self.offer.first_dtypes[name], package = found
        if package and (version := installed_version(package)):
            self.environment[package] = version

    def _missing_package(self, subject: str) -> str:
        package = BUILT_IN[subject].package if subject in BUILT_IN else None
        return package if package and not installed_version(package) else ""

    def cases(self, path: Path) -> list[Case]:
        return cases_in(path)

    def plan(self, files: list[Path]) -> list[tuple[CellId, Case]]:
        """The cells that a run of these files has."""
        cases = [case for file in files if self.selection.may_want(file) for case in cases_in(file)]
        cells = {cell: case for case in cases for cell in self.selection.cells_of(case, self.offer)}
        return [(cell, cells[cell]) for cell in self.selection.arrange(list(cells), cases, files)]

    def script(self, case: Case, result: CellResult) -> str:
        from torchconform.repro import script

        return script(self, case, result)

    def judge(self, cell: CellId, case: Case) -> CellResult:
        if missing := self.missing(cell, case.settings):
            return CellResult(*cell, "not_run", message=missing, rule=case.rule)
        self.warm_up(cell.mode)
        started = time.perf_counter()
        result = Judge(cell, case, lambda who, mode: self.trial(case, cell._replace(subject=who, mode=mode))).result()
        if result.outcome == "wrong" and result.stage == "eager" and case.settings.ranks == 1:
            with contextlib.suppress(Died):
                call = isolated(
                    lambda: first_wrong_call(case, load_subject(cell.subject), cell.dtype, cell.device),
                    self.timeout,
                )
                result.cause = f"{call}() gives a wrong result" if call else result.cause
        result.seconds = round(time.perf_counter() - started, 3)
        return result

    def missing(self, cell: CellId, settings: Settings = Settings()) -> str:  # noqa: B008
        """Why the cell cannot run on this machine, if it cannot."""
        if cell.device not in self.offer.devices:
            return f"there is no {cell.device} device"
        if cell.device == "cuda" and torch.cuda.device_count() < settings.ranks:
            return f"it needs {settings.ranks} GPUs"
        if settings.ranks > 1 and not torch.distributed.is_available():
            return "this PyTorch was built without torch.distributed"
        if cell.mode in OTHER_COMPILERS and not importlib.util.find_spec(cell.mode):
            return f"{cell.mode} is not installed"
        needed = settings.needs if settings.needs and not installed_version(settings.needs) else ""
        package = self._missing_package(cell.subject) or needed
        return package and f"{package} is not installed"

    def trial(self, case: Case, cell: CellId) -> Trial:
        ranks = case.settings.ranks

        def on_rank(rank: int, folder: Path) -> Trial:
            # The case's temporary files go with the folder, however the process ends.
            tempfile.tempdir = str(folder)
            # The subject's module may have asked for more, and a thread pool does not survive a fork.
            torch.set_num_threads(1)
            if ranks > 1:
                _join_process_group(rank, ranks, folder, cell.device)
            subject = CONTROLS.get(cell.subject) or load_subject(cell.subject)
            return run_trial(case, subject, cell.dtype, cell.device, cell.mode)

        try:
            trials = on_ranks(on_rank, ranks, self.timeout, failed=lambda trial: not trial.finished)
        except Died as died:
            cause = "it hangs" if died.outcome == "timeout" else str(died)
            return Trial([Problem(died.outcome, died.outcome, str(died), None, str(died), cause, died.output)])
        if any(os.strerror(errno.ENOSPC) in problem.traceback for trial in trials for problem in trial.problems):
            raise UsageError(f"the disk is full: cells write to {tempfile.gettempdir()} and {cache_folder()}")
        # The rank that stopped first has the cause. The others only lost their peer.
        return next((t for t in trials if not t.finished), None) or max(trials, key=lambda t: len(t.problems))

    def warm_up(self, mode: str) -> None:
        if mode in self._warm:
            return
        if mode != "eager" and self._warm <= {"eager"}:
            self._run_canary()
        self._warm.add(mode)
        if mode == "inductor" and "compiler" in self.environment:
            toolchain.share_setup()
            # Vectorizing an index imports this, which would take longer than the rest of many cells.
            importlib.import_module("sympy.physics.units")
            toolchain.wait_until_settled()
        if self._may_warm_up and (mode != "eager" or not self.selection.cells):
            try:
                _compile_something(mode)
            except Exception as error:
                # Anything else fails again in the cells, which report it.
                toolchain.raise_if_at_fault(error)
        # Collections in a child would otherwise touch, and so copy, every page of the parent.
        gc.freeze()

    def _run_canary(self) -> None:
        try:
            unseen = canary() if self._may_warm_up else isolated(canary, _SETUP_SECONDS)
        except Exception as error:
            unseen = f"anything ({describe_error(error)})"
        if unseen:
            self.problems.append(
                f"The canary failed: on this PyTorch the observer did not see {unseen}, "
                "so the verdicts on compiled cells cannot be trusted."
            )


def _compile_something(mode: str) -> None:
    importlib.import_module("torch._dynamo")
    if compiler := compiler_for(mode):
        # In a build for an accelerator, autograd starts threads that a fork would lose, even with no device.
        x = torch.ones(8, 32, requires_grad=torch.accelerator.current_accelerator() is None)
        # The second result is the kernel that the toolchain has already built.
        output, _ = compiler(lambda x, w, y: (F.linear(x, w), y.exp()))(
            x, Wrapper.wrap(torch.ones(4, 32)), torch.ones(64)
        )
        if x.requires_grad:
            output.sum().backward()


def _join_process_group(rank: int, ranks: int, folder: Path, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    store = torch.distributed.FileStore(os.fspath(folder / "store"), ranks)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
