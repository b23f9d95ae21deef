"""Choosing a cell's repro by running its scripts."""

import re
from dataclasses import replace
from typing import NamedTuple

from torchconform.engine.launcher import IMPORT_SECONDS, Launcher
from torchconform.engine.messages import ReproRequest
from torchconform.engine.process import Died
from torchconform.verdict.records import Problem


class Repro(NamedTuple):
    script: str
    # It was run, and failed as the cell does.
    fails: bool


def shortest_that_fails(launcher: Launcher, request: ReproRequest) -> Repro:
    result, problem = request.result, request.problem
    with launcher.throwaway(result.subject, result.device) as process:
        candidates = launcher.ask_user_code(process, "writing the script").scripts(request, launcher.new_path())
    for script, on_plain_tensors in candidates if problem else ():
        if not (problem and _shows(problem, _ending(launcher, request, script))):
            continue
        # An assertion that fails for plain tensors too has lost something that the case needs.
        is_the_subjects = result.outcome == "wrong" and result.subject != "dense"
        any_way = replace(problem, sketch=None)
        if not (is_the_subjects and _shows(any_way, _ending(launcher, request, on_plain_tensors))):
            return Repro(script, fails=True)
    return Repro(candidates[-1][0], fails=False)


def _ending(launcher: Launcher, request: ReproRequest, script: str) -> str:
    result, path = request.result, launcher.new_path().with_suffix(".py")
    path.write_text(script, "utf-8")
    with launcher.throwaway(result.subject, result.device, result.mode) as process, process.lock:
        # A script with several ranks imports torch in each.
        seconds = request.timeout + 2 * IMPORT_SECONDS
        process.send("run_script", (path,), seconds)
        try:
            return str(process.receive(seconds))
        except Died as died:
            return f"ProcessExitedException: {died}"


def _shows(problem: Problem, ending: str) -> bool:
    if problem.outcome in ("crash", "timeout"):
        return "ProcessExitedException" in ending
    if problem.check == "graph break":
        return "torch._dynamo.exc." in ending or "AssertionError: Dynamo breaks the graph" in ending
    if problem.check in ("refusal", "damaged inputs") or "cannot be read back" in problem.message:
        return "NotImplementedError" in ending or "TypeError" in ending
    if problem.check.startswith("raised"):
        # Its first words too: a script that has lost something may raise another exception of that type.
        name = problem.check.removeprefix("raised ")
        words = re.findall(r"\b[a-z]{2,}\b", problem.message.partition(f"{name}: ")[2].partition("\n")[0])[:4]
        return any(all(word in said for word in words) for said in ending.split(name)[1:])
    last_lines = ending.rpartition("Traceback (most recent call last)")[2]
    if problem.sketch and "The values for attribute" in last_lines:
        return False  # It is the values that should differ, and not a dtype or a shape.
    return "\nAssertionError" in last_lines or "\nWrongValues" in last_lines
