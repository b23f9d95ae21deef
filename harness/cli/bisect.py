import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchconform.bisect import summary
from torchconform.bisect.builds import Builds, with_missing_packages
from torchconform.bisect.commits import Commits
from torchconform.bisect.observation import broken_check, observe, repro_script
from torchconform.bisect.options import add_candidate_options, case_options, cell_options
from torchconform.bisect.search import Answer, Candidates, Search, progress
from torchconform.bisect.stages import find_stage
from torchconform.builds import index, store
from torchconform.builds.environment import Environment
from torchconform.builds.resolving import Held
from torchconform.plan.options import DEFAULT_TIMEOUT, add_promise, all_case_files
from torchconform.plan.selection import Selection
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellId

# The exit statuses that `git bisect run` reads as "skip this commit" and "stop".
CANT_TELL, ABORT = 125, 255

# Each form's options, with the name under which argparse keeps them.
_ENDS = {"--good": "good", "--bad": "bad"}
_BUILDS = {
    "--package": "package",
    "--nightly": "nightly",
    "--index-url": "index_url",
    "--torch-repo": "torch_repo",
}
_FORMS = {
    "--stages": {"--stages": "stages"},
    "--probe": {"--probe": "probe", "--fails-with": "fails_with"},
    "--git": {"--git": "git", **_ENDS, "--build": "build", "--with": "extras"},
    "a search over builds": {**_ENDS, **_BUILDS, "--with": "extras"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cell", nargs="?", metavar="CELL_ID", help="subject/case/dtype/device/mode")
    add("--good", metavar="V", help="a version, a nightly's date or a commit at which the cell is good")
    add("--bad", metavar="V", help="one at which it is bad; if this is the older, the search is for the fix")
    add("--nightly", action="store_true", help="search nightlies; a date or a .dev version implies it")
    add_candidate_options(parser, "the index, or a folder laid out as one (default: uv's, or PyTorch's nightlies)")
    add(
        "--torch-repo",
        metavar="URL",
        help="a PyTorch repository or clone, to look up the nightlies' commits in",
    )
    add("--git", type=Path, metavar="DIR", help="search the commits of this repository")
    add("--build", metavar="COMMAND", help="a shell command that builds or installs each commit")
    add(
        "--stages",
        action="store_true",
        help="find the compiler stage, then the decomposition, pass or lowering",
    )
    add("--probe", action="store_true", help="run the cell once, for `git bisect run`: exit 0, 1 or 125")
    add("--fails-with", metavar="CHECK", help="with --probe: a failure of any other check is 125")
    add_promise(add)
    add("--clear-cache", action="store_true", help="remove cached environments and unfinished searches")


def main(arguments: argparse.Namespace) -> int:
    try:
        if arguments.clear_cache:
            progress(f"Removed {store.clear() / 1e9:.1f} GB of environments and searches.\n")
            if not arguments.cell:
                return 0
        cell = _checked_cell(arguments)
        if arguments.probe:
            return _probe(cell, arguments)
        return _search(cell, arguments)
    except OSError as error:
        raise UsageError(str(error)) from error
    except UsageError as error:
        if not arguments.probe:
            raise
        # Git would take the usual status, 2, for a bad commit.
        print(f"torchconform: {error}", file=sys.stderr)
        return ABORT
    except KeyboardInterrupt:
        progress("\nInterrupted. The same command goes on from here.\n")
        raise


def _checked_cell(arguments: argparse.Namespace) -> CellId:
    """Refuse a wrong call now, and not after the first install."""
    if not arguments.cell:
        raise UsageError("name the cell to bisect, as subject/case/dtype/device/mode")
    form = next(form for form, options in _FORMS.items() if form not in options or getattr(arguments, options[form]))
    for options in _FORMS.values():
        for option, name in options.items():
            if getattr(arguments, name) and option not in _FORMS[form]:
                raise UsageError(f"{option} does not go with {form}")
    if "--good" in _FORMS[form] and not (arguments.good and arguments.bad):
        raise UsageError("give both --good and --bad, or --stages")
    (cell,) = Selection.of(cell=[arguments.cell], use=arguments.use).cells
    if not arguments.probe:
        all_case_files(arguments.cases)
    return cell


def _probe(cell_id: CellId, arguments: argparse.Namespace) -> int:
    seen = observe(Environment(), cell_id, cell_options(arguments))
    cell, check = seen.cell, arguments.fails_with
    if cell and not cell.flaky and cell.outcome == "pass":
        verdict, status = "good", 0
    elif cell and not cell.flaky and (broken_check(cell) == check if check else cell.failed):
        verdict, status = "bad", 1
    else:
        verdict, status = "can't tell", CANT_TELL
    print(f"{verdict}: {seen}")
    return status


def _search(cell: CellId, arguments: argparse.Namespace) -> int:
    command = _command_line(cell, arguments)
    with store.search_folder(command) as folder:
        if arguments.stages:
            finding = find_stage(cell, cell_options(arguments), arguments.cases, arguments.cell_timeout, folder)
            blocks, conclusion, status = finding.blocks, finding.conclusion, 0
            script = repro_script(Environment(), cell, cell_options(arguments))
        else:
            search, answer, notes = (_search_commits if arguments.git else _search_builds)(cell, arguments, folder)
            others = [] if arguments.git else summary.moved_too(search, answer, arguments.package or "torch")
            blocks, conclusion = summary.summarize(search, answer, notes), summary.conclusion(search, answer, others)
            script, status = search.seen[search.candidates.bad].script, int(len(answer.suspects) > 1)
        progress("\n")
        print("\n\n".join([*blocks, *summary.repro(cell, script, case_options(arguments), command), conclusion]))
    return status


def _search_builds(cell: CellId, arguments: argparse.Namespace, folder: Path) -> tuple[Search, Answer, Sequence[str]]:
    package = arguments.package or "torch"
    nightly = arguments.nightly or index.is_nightly(arguments.good) or index.is_nightly(arguments.bad)
    url = index.choose_index(arguments.index_url, nightly)
    builds = index.candidates(index.list_builds(package, url), arguments.good, arguments.bad, nightly)
    extras = with_missing_packages(arguments.extras, [cell.subject], package)
    search, answer = _run(Builds(builds, Held(extras, folder / "held.txt")), cell, arguments, folder)
    if not (nightly and package == "torch"):
        return search, answer, []
    before, after = (
        str(search.seen[name].environment.get("torch_git")) for name in (answer.before, answer.suspects[-1])
    )
    # Builds from elsewhere need not have been made from PyTorch's repository.
    is_official = str(url).startswith(index.PYTORCH_NIGHTLIES.removesuffix("cpu"))
    repository = arguments.torch_repo or (summary.PYTORCH_REPOSITORY if is_official else None)
    return search, answer, [summary.pytorch_commits(before, after, repository)]


def _search_commits(cell: CellId, arguments: argparse.Namespace, folder: Path) -> tuple[Search, Answer, Sequence[str]]:
    commits = Commits(arguments.git, arguments.good, arguments.bad, arguments.build, arguments.extras)
    with commits.checked_out(folder):
        return *_run(commits, cell, arguments, folder), []


def _run(candidates: Candidates, cell: CellId, arguments: argparse.Namespace, folder: Path) -> tuple[Search, Answer]:
    options = cell_options(arguments)
    search = Search(
        candidates,
        lambda environment: observe(environment, cell, options),
        folder,
        lambda environment: repro_script(environment, cell, options),
    )
    return search, search.run()


def _command_line(cell: CellId, arguments: argparse.Namespace) -> list[str]:
    words = ["bisect", str(cell)]
    for option, name in {option: name for options in _FORMS.values() for option, name in options.items()}.items():
        value = getattr(arguments, name)
        for item in filter(None, value if isinstance(value, list) else [value]):
            words += [option] if item is True else [option, str(item)]
    timeout = [] if arguments.cell_timeout == DEFAULT_TIMEOUT else [f"--timeout={arguments.cell_timeout:g}"]
    return [*words, *case_options(arguments), *timeout]
