"""Who is blamed, given what the trials of the subject and of the controls found."""

from dataclasses import replace
from pathlib import Path

import pytest

from torchconform.plan.catalog import Case, Settings
from torchconform.reports.format.results import CellId, CompilerEvent
from torchconform.verdict.judge import judge as decide
from torchconform.verdict.records import Control, Events, Missing, Problem, Purpose, Sketch, Trial, TrialKey, Trials

SKETCH = Sketch([1.0, 2.0], 1e-5)
VALUES = Problem("wrong", "values of the result", "they differ", 0, sketch=SKETCH)
GRADIENT = Problem("wrong", "values of the gradient", "it differs", 1, sketch=SKETCH)
REFUSAL = Problem("unsupported", "refusal", "NotImplementedError: no", line=7)
RAISED = Problem("error", "raised RuntimeError", "no", line=3, origin="trace", gist="no", raised_by_torch=True)
BREAK = CompilerEvent("Skipped: a builtin", "case.py:3")


def trial(*problems, graphs=1, later=0, breaks=(), recompiles=0):
    events = Events(list(breaks), [CompilerEvent("size mismatch", "case.py:1")] * recompiles)
    return Trial(list(problems), events, 1, graphs, graphs + later, finished=not any(p.line for p in problems))


def judge(ours, eager=None, plain=None, wrapper=None, mode="dynamo", others=(), **settings):
    """A closer look finds what the first trial found, unless `others` says otherwise. All other trials are clean."""
    given = {
        TrialKey("eager"): eager,
        TrialKey(mode): ours,
        TrialKey(mode, Control.PLAIN): plain,
        TrialKey(mode, Control.WRAPPER): wrapper,
        **dict(others),
    }
    case, trials = Case("topic.name", Path(), "", settings=Settings(**settings)), Trials()
    while True:
        try:
            return decide(CellId("it", case.name, "float32", "cpu", mode), case, trials).result
        except Missing as missing:
            key = missing.key
            trials[key] = given.get(key) or given.get(key._replace(purpose=Purpose.CHECK)) or trial()


def test_a_passing_cell_needs_one_trial():
    case, trials = Case("topic.name", Path(), ""), Trials({TrialKey("inductor"): trial()})
    assert decide(CellId("it", case.name, "float32", "cpu", "inductor"), case, trials).result.outcome == "pass"


def test_a_cell_that_compiled_nothing_fails_even_if_the_controls_compile_nothing():
    result = judge(trial(graphs=0), plain=trial(graphs=0))
    assert (result.outcome, result.check) == ("error", "compiled nothing")


def test_a_control_excuses_only_the_check_that_it_fails():
    assert judge(trial(VALUES), wrapper=trial(VALUES)).outcome == "torch_limit"
    result = judge(trial(VALUES, GRADIENT), wrapper=trial(VALUES))
    assert (result.outcome, result.check) == ("wrong", GRADIENT.check)


@pytest.mark.parametrize("projections", [[1.0, 2.01], [1.0, float("nan")]])
def test_a_control_with_other_wrong_values_excuses_nothing(projections):
    replayed = trial(replace(VALUES, sketch=Sketch(projections, 1e-5)))
    others = {TrialKey("dynamo", Control.WRAPPER, Purpose.REPLAY_VALUES): replayed}
    assert judge(trial(VALUES), wrapper=trial(VALUES), others=others).outcome == "wrong"


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        ({}, "torch_limit"),
        ({"origin": "elsewhere"}, "error"),
        ({"gist": "other"}, "error"),
        ({"in_twin": True}, "error"),
    ],
)
def test_a_control_must_raise_in_the_same_way(change, outcome):
    assert judge(trial(RAISED), wrapper=trial(replace(RAISED, **change))).outcome == outcome


def test_an_exception_that_is_not_pytorchs_is_no_limit_of_pytorch():
    typo = replace(RAISED, raised_by_torch=False)
    assert judge(trial(typo), plain=trial(typo)).outcome == "error"


def test_a_case_that_fails_as_its_own_twin_is_broken():
    broken = trial(replace(RAISED, in_twin=True))
    result = judge(broken, eager=broken, plain=broken, others={TrialKey("eager", Control.PLAIN): broken})
    assert (result.outcome, result.check) == ("error", "broken case")


def test_a_limit_of_a_later_stage_does_not_excuse_what_is_wrong_before_it():
    result = judge(trial(VALUES), eager=trial(VALUES), wrapper=trial(VALUES))
    assert (result.outcome, result.stage) == ("wrong", "eager")
    result = judge(trial(VALUES), wrapper=trial(VALUES), mode="aot_eager", others={TrialKey("dynamo"): trial(VALUES)})
    assert (result.outcome, result.stage) == ("wrong", "dynamo")


def test_a_refusal_is_clean_only_if_eager_refuses_too():
    assert judge(trial(REFUSAL), eager=trial(REFUSAL)).outcome == "unsupported"
    assert judge(trial(REFUSAL)).outcome == "error"


@pytest.mark.parametrize(
    ("watched", "outcome"),
    [(trial(), "error"), (trial(replace(REFUSAL, outcome="wrong", check="damaged inputs")), "wrong")],
)
def test_a_refusal_must_stand_when_it_is_watched(watched, outcome):
    others = {TrialKey("eager", None, Purpose.WATCH_REFUSAL): watched}
    assert judge(trial(REFUSAL), eager=trial(REFUSAL), others=others).outcome == outcome


def test_a_refusal_does_not_hide_a_wrong_value_before_it():
    assert judge(trial(VALUES, REFUSAL), eager=trial(VALUES, REFUSAL)).outcome == "wrong"


@pytest.mark.parametrize(("outcome", "check"), [("timeout", "timeout"), ("crash", "crash"), ("error", "out of memory")])
def test_a_breakdown_is_never_excused(outcome, check):
    ended = Trial([Problem(outcome, check, "no result")])
    assert judge(ended, plain=ended).outcome == outcome


def test_breaks_are_told_apart_from_the_controls():
    shared = trial(graphs=2, breaks=[BREAK])
    assert judge(shared, plain=shared).outcome == "torch_limit"
    assert judge(shared, plain=shared, may_break=True).outcome == "pass"
    own = CompilerEvent(BREAK.reason, "subject.py:9")
    result = judge(trial(graphs=3, breaks=[BREAK, own]), plain=shared, may_break=True)
    assert result.outcome == "wrong"
    assert [event.in_control for event in result.graph_breaks] == [True, False]


def test_a_break_that_the_scenario_has_is_not_blamed_for_an_exception():
    raised, shared = trial(RAISED, graphs=0, breaks=[BREAK]), trial(graphs=2, breaks=[BREAK])
    assert judge(raised, plain=shared, may_break=True).check == RAISED.check


def test_the_nested_control_excuses_only_exceptions_of_the_compiler():
    def nested(mode, like):
        return judge(like, mode=mode, others={TrialKey(mode, Control.NESTED_WRAPPER): like}).outcome

    assert nested("dynamo", trial(RAISED)) == "torch_limit"
    assert nested("eager", trial(RAISED)) == "error"
    assert nested("dynamo", trial(VALUES)) == "wrong"
    assert nested("dynamo", trial(graphs=3, recompiles=2)) == "wrong"


def test_the_budget_is_what_either_control_needs():
    three = trial(graphs=3, recompiles=2)
    assert judge(three, plain=trial(graphs=2)).outcome == "wrong"
    assert judge(three, plain=trial(graphs=2), wrapper=three).outcome == "pass"
    assert judge(three, plain=trial(graphs=2), spare_graphs=1).outcome == "pass"


def test_a_recompile_for_an_equivalent_input_is_wrong():
    assert "second, equivalent input" in judge(trial(later=1, recompiles=1)).message


@pytest.mark.parametrize(
    ("guard", "shown"),
    [
        ("fn._modules['0'].weight.scale == 1.5", "it.scale == N"),
        (
            "___check_type_id(w.codes), type=<class 'mylib.Codes'>",
            "___check_type_id(it.codes), type=<class 'mylib.Codes'>",
        ),
        ("args[0].layout == torch.strided", "it.layout == torch.strided"),
    ],
)
def test_the_cause_of_a_recompile_hides_the_cases_variables_and_nothing_else(guard, shown):
    recompiled = replace(trial(later=1), events=Events([], [CompilerEvent(guard, "case.py:1")]))
    assert judge(recompiled).cause.endswith(f"fails: {shown}")


def test_each_stage_is_compared_with_the_control_at_that_stage():
    later = replace(RAISED, message="not here either", gist="not here either")
    earlier = {TrialKey("dynamo"): trial(RAISED), TrialKey("dynamo", Control.WRAPPER): trial(RAISED)}
    assert judge(trial(later), wrapper=trial(later), mode="aot_eager", others=earlier).outcome == "torch_limit"
    del earlier[TrialKey("dynamo", Control.WRAPPER)]
    assert judge(trial(later), wrapper=trial(later), mode="aot_eager", others=earlier).outcome == "error"


def test_a_break_that_a_plain_tensor_has_without_a_backend_needs_no_other_control():
    case = Case("topic.name", Path(), "", settings=Settings(may_break=True))
    broken = trial(graphs=2, breaks=[BREAK])
    trials = Trials({TrialKey("inductor"): broken, TrialKey("dynamo", Control.PLAIN): broken})
    result = decide(CellId("it", case.name, "float32", "cpu", "inductor"), case, trials).result
    assert (result.outcome, result.plain.graph_breaks) == ("pass", 1)
