"""Everything that the engine can ask of a worker."""

import contextlib
import gc
import importlib
import platform
import runpy
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchconform import __version__
from torchconform.engine.messages import Machine, ReproRequest, TrialRequest
from torchconform.plan.catalog import Case
from torchconform.plan.modes import abilities
from torchconform.plan.options import Isolation
from torchconform.plan.selection import SubjectFacts
from torchconform.repro.script import scripts
from torchconform.trial import (
    blame,
    case_files,
    first_build,
    graphs,
    loading,
    modes,
    observer,
    refusals,
    replay,
    sending,
)
from torchconform.trial.controls import CONTROLS
from torchconform.trial.run import Attempt
from torchconform.verdict.records import Purpose, Trial
from torchconform.worker import devices, forking, shortcuts, warming
from torchconform.worker.coverage_data import measured
from torchconform.worker.module_state import ModuleState
from torchconform.worker.toolchain import Toolchain
from torchconform.worker.torch_state import TorchState


class Worker:
    """It serves one device, and either one subject or the controls."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._gpus = devices.count_gpus(hide=device == "cpu")
        forking.avoid_helper_threads()
        loading.write_no_bytecode_for_fresh_edits()
        self._toolchain = Toolchain()
        self._torch_state = TorchState()
        self._subject_name = ""
        self._subject_state = ModuleState([])
        self._settings: list[str] = []
        self._modules_without_subject: set[str] = set()
        self._coverage: dict[str, Any] | None = None
        self._opened_by_subject = self._has_peers = False
        self._trials = 0

    def machine(self) -> Machine:
        environment = {
            "torch": str(torch.__version__),
            "torch_git": torch.version.git_version,
            "torchconform": __version__,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        }
        return Machine(environment, self._gpus, torch.distributed.is_available(), Path(torch.version.__file__))

    def gpu_name(self) -> str:
        """Raises `UsageError` unless the GPU works."""
        return devices.try_gpu()

    def can_fork(self) -> bool:
        return not self._opened_by_subject and forking.is_safe()

    def knows_mode(self, mode: str) -> bool:
        return modes.is_known(mode)

    def compiler(self) -> tuple[str, bool]:
        """The C++ compiler's version, and whether Inductor's header is already built."""
        return self._toolchain.compiler, self._toolchain.is_ready()

    def build_header(self) -> None:
        """This leaves the process unfit for trials."""
        self._toolchain.get_ready()

    def import_dynamo(self) -> None:
        importlib.import_module("torch._dynamo")

    def import_dtensor(self) -> None:
        warming.import_dtensor()

    def import_inductor(self) -> None:
        warming.import_inductor()

    def canary(self) -> str:
        """What the observer fails to see on this PyTorch, if anything."""
        try:
            return observer.canary()
        except Exception as error:
            return f"anything ({loading.describe_error(error)})"

    def warm_up(self, mode: str) -> None:
        """Pay for imports and a first compile now, outside any trial's time."""
        shortcuts.skip_guard_timing()
        if abilities(mode).builds_kernels:
            shortcuts.build_dtype_rules_once()
            if self._device == "cpu":
                self._toolchain.install()
        if abilities(mode).just_in_time:
            warming.compile_a_product(mode, self._device)
        self._torch_state.restore()

    def why_broken(self, mode: str) -> str:
        """Nothing, if the mode works."""
        return warming.why_broken(mode, self._device)

    def load_libraries(self, modules: list[str]) -> bool:
        """Import what a subject has imported before. Returns whether its next parent can be forked from here."""
        self._modules_without_subject = set(sys.modules)
        with self._importing():
            for name in modules:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        return self.can_fork() and not any(map(loading.is_users_module, self._subjects_modules().values()))

    def load_subject(self, name: str, isolation: Isolation) -> None:
        self._subject_name, self._coverage = name, isolation.coverage
        self._modules_without_subject = self._modules_without_subject or set(sys.modules)
        with self._importing(), measured(self._coverage):
            if isolation.sent_subject:
                sending.receive(isolation.sent_subject)
            self._subject_state = ModuleState(loading.import_subject(name, self._modules_without_subject))

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        pipes = forking.open_pipes()
        with self._torch_state.keeping_settings() as settings:
            yield
        self._settings += settings
        self._opened_by_subject |= bool(forking.open_pipes() - pipes)

    def _subjects_modules(self) -> dict[str, Any]:
        return {name: module for name, module in list(sys.modules.items()) if name not in self._modules_without_subject}

    def needs(self) -> tuple[list[str], int]:
        """The devices that the subject works on, and its number of ranks."""
        subject = loading.load_subject(self._subject_name)
        return list(subject.devices), subject.ranks

    def try_subject(self) -> SubjectFacts:
        facts = first_build.try_subject(self._subject_name, self._device)
        own_code, libraries = loading.origins(self._subjects_modules())
        return replace(facts, settings=self._settings, own_code=own_code, libraries=libraries)

    def cases(self, path: Path, only: str = "") -> list[Case]:
        self.load_cases(path)
        return case_files.cases_in(path, only)

    def load_cases(self, path: Path) -> None:
        case_files.load_module(path)
        self._torch_state.restore()

    def join_ranks(self, rank: int, ranks: int, store: Path) -> None:
        devices.join_process_group(rank, ranks, store, self._device)
        self._has_peers = True

    def run_trial(self, request: TrialRequest) -> tuple[Trial, bool]:
        """Returns the record, and whether this process is ready for another trial."""
        if request.key.mode == "inductor":
            shortcuts.share_generated_code(request.generated_code)
            takes_turns = request.generated_code and self._has_peers
            shortcuts.generate_code_in_turns(request.folder.with_suffix(".lock") if takes_turns else None)
        if request.before:
            request.before()
        known_modules = len(sys.modules)
        trial = self._run(request)
        trial.alone = self._trials == 0 and not request.generated_code
        self._trials += 1
        if request.is_last:
            return trial, False
        self._torch_state.restore()
        changed = self._subject_state.restore()
        # An import cannot be undone: the module would not register its handlers again, or be fresh again.
        imported = list(sys.modules.values())[known_modules:]
        if imported and (changed or any(map(loading.is_users_module, imported))):
            return trial, False
        # A trial's garbage can hold large tensors, and its finalizers must not run inside the next trial.
        gc.collect(0)
        return trial, devices.still_works(self._device)

    def attempt(self, request: TrialRequest) -> Attempt:
        mode, control, _, sample = request.key
        torch.set_num_threads(request.case.settings.threads)
        subject = CONTROLS[control] if control else loading.load_subject(self._subject_name)
        subject, compiler = first_build.as_judged(subject, request.is_layer), modes.compiler_for(mode)
        rounds = 1 if request.case.settings.runs_once or not abilities(mode).just_in_time else request.rounds
        return Attempt(
            request.case,
            subject,
            request.dtype,
            self._device,
            request.folder,
            compiler,
            rounds,
            request.promise,
            sample,
            request.sample_file,
        )

    def _run(self, request: TrialRequest) -> Trial:
        attempt = self.attempt(request)
        match request.key.purpose, request.earlier:
            case Purpose.MEASURE_COVERAGE, _:
                with measured(self._coverage):
                    return attempt.run()
            case Purpose.WATCH_REFUSAL, _:
                return refusals.watch_refusal(attempt)
            case Purpose.FIND_WRONG_CALL, _:
                return blame.find_wrong_call(attempt)
            case Purpose.RECORD_VALUES, _:
                return replay.record_values(attempt)
            case Purpose.REPLAY_VALUES, Trial() as recorded:
                return replay.replay_values(attempt, recorded)
            case Purpose.CAPTURE_GRAPHS, _:
                return graphs.capture_graphs(attempt)
            case Purpose.TRY_GRAPHS, Trial() as captured:
                return graphs.try_graphs(attempt, captured)
        return attempt.run()

    def scripts(self, request: ReproRequest, folder: Path) -> list[tuple[str, str]]:
        return scripts(request, folder)

    def run_script(self, path: Path) -> str:
        """The traceback that it ends with, if any."""
        # This rebuilds a pool of threads that the fork has lost. Autograd's threads would race to do so, and may abort.
        torch.set_num_threads(1)
        try:
            runpy.run_path(str(path), run_name="__main__")
        except BaseException as error:
            return "".join(traceback.format_exception(error))
        return ""
