"""Finding out what works before any cell is judged: the devices, the modes and the subjects."""

import contextlib
import functools
import importlib.metadata
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torchconform.engine.launcher import Launcher
from torchconform.engine.once import Once
from torchconform.engine.pool import TEAMS_PER_GPU, cores
from torchconform.engine.process import Process
from torchconform.engine.team import Team
from torchconform.plan.catalog import BUILT_IN_FOLDER, Settings, case_files, is_sweep
from torchconform.plan.modes import OTHER_MODES, abilities
from torchconform.plan.selection import Offer, Selection
from torchconform.published import BUILT_IN
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import STAGES, CellId


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


class Setup:
    """Making one raises `UsageError` if no cell could be judged. With `will_judge` off, it prepares no compiler."""

    def __init__(self, launcher: Launcher, selection: Selection, will_judge: bool) -> None:
        self._launcher, self._once = launcher, Once()
        root = launcher.ask_torch(launcher.root, "importing torch")
        self._machine = root.machine()
        self.environment = dict(self._machine.environment)
        self.problems: list[str] = []
        self.offer = Offer(["cpu", "cuda"] if self._machine.gpus else ["cpu"])
        devices = [device for device in self.offer.devices if device in (selection.devices or self.offer.devices)]
        modes = [mode for mode in selection.modes if not _missing_compiler(mode)]
        # A mode that the root does not know may be a backend that a subject's module registers.
        self._own_modes: dict[str, set[str]] = {mode: set() for mode in modes if not root.knows_mode(mode)}
        self._obstacles: dict[tuple[str, str], str] = {}
        self._has_header = False
        if will_judge:
            self._prepare_root([mode for mode in modes if mode not in self._own_modes], devices)
            if "cuda" in devices:
                with launcher.throwaway(None, "cuda") as process:
                    self.environment["gpu"] = launcher.ask_torch(process, "starting CUDA").gpu_name()
        # What the root imports before it forks, no worker has to import.
        root.import_dtensor()
        for file in filter(selection.may_want, case_files([BUILT_IN_FOLDER])):
            # Reading the sweep's samples is slow the first time, and a mistyped subject should not wait for that.
            if not is_sweep(file):
                launcher.load_cases(launcher.root, file)
        self._try_subjects([name for name in selection.subjects if not _missing_package(name)], devices)

    def controls_mode(self, mode: str) -> str:
        """The controls cannot have a backend that a subject registers. Graphs and breaks are Dynamo's in any case."""
        return "dynamo" if mode in self._own_modes else mode

    def obstacle(self, cell: CellId, settings: Settings = Settings()) -> str:  # noqa: B008
        """Why the cell cannot run here, if it cannot."""
        if cell.device not in self.offer.devices:
            return f"there is no {cell.device} device"
        if lack := self._lack_for(settings.ranks, cell.device):
            return lack
        needed = settings.needs if settings.needs and not installed_version(settings.needs) else ""
        if package := _missing_compiler(cell.mode) or _missing_package(cell.subject) or needed:
            return f"{package} is not installed"
        if (cell.subject, cell.device) in self._obstacles:
            return self._obstacles[cell.subject, cell.device]
        if cell.subject not in self._own_modes.get(cell.mode, [cell.subject]):
            return f"only another subject's module registers the backend {cell.mode}"
        return ""

    def wait_for_mode(self, mode: str, device: str) -> None:
        if abilities(mode).builds_kernels and device == "cpu":
            self._once("header", self._build_header)

    def require_mode(self, mode: str, device: str) -> None:
        """Raise `UsageError` unless the mode works on a plain tensor. If it does not, no subject is to blame."""

        def check() -> None:
            with self._launcher.throwaway(None, device, mode) as process:
                if failure := self._launcher.ask_torch(process, f"trying the mode {mode}").why_broken(mode):
                    raise UsageError(f"the mode {mode} does not work on {device}: {failure}")

        if mode != "eager" and mode not in self._own_modes:
            self._once((mode, device), check)

    def _prepare_root(self, modes: list[str], devices: list[str]) -> None:
        """Warm up what every worker will be forked from. Other processes use the second core meanwhile."""
        launcher, cold = self._launcher, []
        kernel_modes = [mode for mode in modes if abilities(mode).builds_kernels]
        if kernel_modes and "cpu" in devices:
            root = launcher.ask_torch(launcher.root, "looking for a C++ compiler")
            self.environment["compiler"], self._has_header = root.compiler()
            cold = [] if self._has_header else kernel_modes
        if not (set(modes) - {"eager"} or self._own_modes):
            return
        launcher.ask_torch(launcher.root, "importing Dynamo").import_dynamo()
        # Inductor's cells come last, and wait for this. A failure is theirs to report.
        if cold:
            builder = launcher.new_process(None, "cpu")
            _in_background(lambda: self._once("header", lambda: self._build_header(builder)))
        forks = launcher.unseen is None and launcher.can_fork(launcher.root)
        canary = launcher.new_process(None, "cpu") if forks else launcher.root
        ask = launcher.ask_torch(canary, "running the canary").canary
        seeing = _in_background(lambda: ask() if launcher.unseen is None else launcher.unseen)
        for mode in modes if "cpu" in devices and launcher.can_fork(launcher.root) else ():
            if mode in kernel_modes:
                launcher.ask_torch(launcher.root, "importing Inductor").import_inductor()
            if mode not in cold:
                launcher.warm_up(launcher.root, mode)
        launcher.unseen = unseen = seeing.result()
        if canary is not launcher.root:
            canary.stop()
        if unseen:
            self.problems.append(
                f"The canary failed: on this PyTorch the observer did not see {unseen}, "
                "so the verdicts on compiled cells cannot be trusted."
            )

    def _build_header(self, builder: Process | None = None) -> None:
        if not self._has_header:
            builder = builder or self._launcher.new_process(None, "cpu")
            self._launcher.ask_torch(builder, "building Inductor's header").build_header()
            builder.stop()

    def _try_subjects(self, subjects: list[str], devices: list[str]) -> None:
        pairs = list(itertools.product(subjects, devices))
        threads = ThreadPoolExecutor(min(cores(), TEAMS_PER_GPU) if "cuda" in devices else cores())
        try:
            failures = list(filter(None, threads.map(lambda pair: self._try_subject(*pair), pairs)))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        tried = {name: self.offer.subjects[name] for name in subjects}
        for facts in tried.values():
            if facts.package and (version := installed_version(facts.package)):
                self.environment[facts.package] = version
        if settings := [f"{name}: {', '.join(facts.settings)}" for name, facts in tried.items() if facts.settings]:
            self.environment["settings"] = "; ".join(settings)
        if pairs and len(failures) == len(pairs):
            raise UsageError(failures[0])
        self.problems += dict.fromkeys(failures)
        for mode, registrants in self._own_modes.items():
            if not registrants:
                choices = ", ".join([*STAGES, *OTHER_MODES])
                raise UsageError(f"unknown mode {mode!r}: choose from {choices} or a registered backend")

    def _try_subject(self, name: str, device: str) -> str:
        """Returns what is wrong with it. Needing what this machine lacks is only an obstacle."""
        launcher, doing = self._launcher, f"building the subject {name}"
        try:
            with launcher.throwaway(name, device) as process:
                worker = launcher.ask_user_code(process, doing)
                for mode in filter(worker.knows_mode, self._own_modes):
                    self._own_modes[mode].add(name)
                devices, ranks = worker.needs()
                if lack := self._lack_for(ranks, device) if device in devices else f"the subject needs {devices[0]}":
                    self._obstacles[name, device] = lack
                elif ranks == 1:
                    self.offer.subjects[name] = worker.try_subject()
                else:
                    with contextlib.closing(Team.start(launcher, name, device, ranks)) as team:
                        found = team.on_each_rank(lambda _, rank: launcher.ask_user_code(rank, doing).try_subject())
                        self.offer.subjects[name] = found[0]
        except UsageError as error:
            self._obstacles[name, device] = str(error)
            return str(error)
        return ""

    def _lack_for(self, ranks: int, device: str) -> str:
        if device == "cuda" and self._machine.gpus < ranks:
            return f"it needs {ranks} GPUs"
        return (
            "this PyTorch was built without torch.distributed"
            if ranks > 1 and not self._machine.has_distributed
            else ""
        )


def _in_background[T](work: Callable[[], T]) -> Future[T]:
    threads = ThreadPoolExecutor(1)
    future = threads.submit(work)
    threads.shutdown(wait=False)
    return future


def _missing_package(subject: str) -> str:
    package = BUILT_IN[subject].package if subject in BUILT_IN else None
    return package if package and not installed_version(package) else ""


def _missing_compiler(mode: str) -> str:
    package = abilities(mode).package
    return mode if package and not installed_version(package) else ""
