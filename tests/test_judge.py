"""Who is blamed, given what the trials of the subject and of the controls found."""

from pathlib import Path

from torchconform.catalog import Case, Settings
from torchconform.control import CONTROLS
from torchconform.judge import Judge
from torchconform.observer import Events
from torchconform.reports.results import CellId, CompilerEvent
from torchconform.trial import Problem, Trial

PLAIN, WRAPPER, _ = CONTROLS
VALUES = Problem("wrong", "values of the result", "they differ", 0)
GRADIENT = Problem("wrong", "values of the gradient", "it differs", 1)
REFUSAL = Problem("unsupported", "refusal", "NotImplementedError: no", 7)
BREAK = CompilerEvent("Skipped: a builtin", "case.py:3")


def trial(*problems, graphs=1, later=0, breaks=(), recompiles=0):
    events = Events(list(breaks), [CompilerEvent("size mismatch", "case.py:1")] * recompiles)
    return Trial(list(problems), events, 1, graphs, graphs + later, finished=REFUSAL not in problems)


def judge(ours, eager=None, plain=None, wrapper=None, **settings):
    trials = {
        ("it", "dynamo"): ours,
        ("it", "eager"): eager,
        (PLAIN, "dynamo"): plain,
        (WRAPPER, "dynamo"): wrapper,
    }
    case = Case("topic.name", Path(), "", "", "A rule.", "", Settings(**settings), False)
    return Judge(
        CellId("it", case.name, "float32", "cpu", "dynamo"), case, lambda *key: trials.get(key) or trial()
    ).result()


def test_a_cell_that_compiled_nothing_has_not_passed():
    assert judge(trial()).outcome == "pass"
    assert judge(trial(graphs=0)).check == "compiled nothing"


def test_a_control_excuses_only_the_check_that_it_fails():
    assert judge(trial(VALUES), wrapper=trial(VALUES)).outcome == "torch_limit"
    result = judge(trial(VALUES, GRADIENT), wrapper=trial(VALUES))
    assert (result.outcome, result.check) == ("wrong", GRADIENT.check)


def test_a_control_that_raises_elsewhere_excuses_nothing():
    ours, theirs = (Problem("error", "raised RuntimeError", "", 3, origin) for origin in ("dispatch", "functionalize"))
    assert judge(trial(ours), wrapper=trial(theirs)).outcome == "error"


def test_a_limit_of_the_compiler_does_not_excuse_what_is_wrong_in_eager():
    result = judge(trial(VALUES), eager=trial(VALUES), wrapper=trial(VALUES))
    assert (result.outcome, result.stage) == ("wrong", "eager")


def test_a_refusal_is_clean_only_if_eager_refuses_too():
    assert judge(trial(REFUSAL), eager=trial(REFUSAL)).outcome == "unsupported"
    assert judge(trial(REFUSAL)).outcome == "error"


def test_a_refusal_does_not_hide_a_wrong_value_before_it():
    assert judge(trial(VALUES, REFUSAL), eager=trial(VALUES, REFUSAL)).outcome == "wrong"


def test_a_hang_is_never_excused():
    hang = trial(Problem("timeout", "timeout", "no result"))
    assert judge(hang, plain=hang).outcome == "timeout"


def test_breaks_are_told_apart_from_the_controls():
    shared = trial(graphs=2, breaks=[BREAK])
    assert judge(shared, plain=shared).outcome == "torch_limit"
    assert judge(shared, plain=shared, may_break=True).outcome == "pass"
    own = CompilerEvent(BREAK.reason, "subject.py:9")
    result = judge(trial(graphs=3, breaks=[BREAK, own]), plain=shared, may_break=True)
    assert result.outcome == "wrong"
    assert [event.in_control for event in result.graph_breaks] == [True, False]


def test_the_budget_is_what_either_control_needs():
    three = trial(graphs=3, recompiles=2)
    assert judge(three, plain=trial(graphs=2)).outcome == "wrong"
    assert judge(three, plain=trial(graphs=2), wrapper=three).outcome == "pass"
    assert judge(three, plain=trial(graphs=2), spare_graphs=1).outcome == "pass"


def test_a_recompile_for_an_equivalent_input_is_wrong():
    assert "second, equivalent input" in judge(trial(later=1, recompiles=1)).message
