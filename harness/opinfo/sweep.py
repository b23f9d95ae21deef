"""All the samples of one op. Each is tried, and the worst is what the trial sees."""

import json
from collections.abc import Iterator
from unittest import SkipTest

from torchconform.checks import WrongValues
from torchconform.opinfo.comparing import Comparison, Mismatch, NoTest
from torchconform.opinfo.samples import IMPORTS, Op
from torchconform.plan.modes import abilities
from torchconform.trial import building
from torchconform.trial.cell import Cell
from torchconform.trial.exceptions import UNANSWERED, NeedsAWeight, looks_like_refusal, refused_op
from torchconform.verdict.records import Sample


def sweep(cell: Cell, op: Op) -> None:
    """A wrong result comes before an exception. A refusal counts only if no sample gave a result."""
    if cell.subject.is_layer:
        raise NeedsAWeight
    first: dict[str, tuple[Comparison, Exception | None]] = {}
    for comparison in [_from_key(cell, op)] if cell.only_sample else _comparisons(cell, op):
        # An operator would only hide the same refusal in a TypeError.
        if comparison.call.expression.startswith("operator.") and "refused" in first:
            continue
        if cell.sample_file:
            cell.sample_file.write_text(json.dumps(_sample(cell, op, comparison, after_a_write=False)))
        outcome, error = _outcome(cell, comparison)
        first.setdefault(outcome, (comparison, error))
        if cell.events.graph_breaks and not cell.events.sample:
            cell.events.sample = _sample(cell, op, comparison, after_a_write=False)
        # After an exception on one rank, the others are at another collective.
        if outcome == "wrong" or (outcome == "raised" and cell.subject.ranks > 1):
            break
    if "right" in first:
        cell.compared.add("tensors")
    if worst := first.get("wrong") or first.get("raised") or (None if "right" in first else first.get("refused")):
        _fail(cell, op, *worst)
    if "right" not in first:
        takes_none = "the subject takes none of its samples, or they have no single answer"
        raise SkipTest(takes_none if op.calls else "the op has no sample with a floating-point tensor")


def _key(op: Op, comparison: Comparison) -> str:
    return json.dumps([op.calls.index(comparison.call), comparison.places, comparison.with_gradient])


def _from_key(cell: Cell, op: Op) -> Comparison:
    index, places, with_gradient = json.loads(cell.only_sample)
    return Comparison(cell, op.calls[index], places, with_gradient, op.is_undefined)


def _comparisons(cell: Cell, op: Op) -> Iterator[Comparison]:
    calls = op.calls
    if cell.is_compiled:
        # Each call is a compile. The last ones are the large samples, which every subject takes.
        functions = [call for call in calls if call.variant == "function"]
        calls = [*functions[:1], *functions[1:][-1:], *[call for call in calls if call.variant == "gradient"][-1:]]
    trains = None
    for call in calls:
        each = [[name] for name in call.floating[:3]] + [["out"]] * ("out" in call.floating[3:])
        for places in each[:1] if cell.is_compiled else each + [call.floating] * (len(call.floating) > 1):
            wanted = call.differentiable if cell.wants("gradients") and abilities(cell.mode).gradients else []
            if set(wanted).intersection(places):
                trains = _trains(cell) if trains is None else trains
                wanted = wanted if trains else [name for name in wanted if name not in places]
            if wanted or call.variant != "gradient":
                yield Comparison(cell, call, places, wanted, op.is_undefined)


def _trains(cell: Cell) -> bool:
    if not cell.wants("training"):
        return False
    try:
        building.require_gradients(cell.subject, cell.dtype, cell.device, cell.owners)
    except Exception:
        return False  # The topic `backward` judges that.
    return True


def _outcome(cell: Cell, comparison: Comparison) -> tuple[str, Exception | None]:
    try:
        comparison.run()
    except NoTest:
        return "untried", None
    except Mismatch as mismatch:
        return "wrong", mismatch
    except Exception as error:
        # An operator's TypeError may hide a crash, which only a closer look at the whole trial can tell.
        is_in_doubt = isinstance(error, TypeError) and not UNANSWERED.search(str(error))
        if is_in_doubt or not looks_like_refusal(error, cell.owners):
            return "raised", error
        cell.refused_op = cell.refused_op or refused_op(error, cell.owners)
        return "refused", error
    return "right", None


def _sample(cell: Cell, op: Op, comparison: Comparison, after_a_write: bool) -> Sample:
    call = comparison.call
    given = ", ".join(
        f"{name} {'the subject' if name in comparison.places else 'plain'} {list(tensor.shape)}"
        for name, tensor in call.inputs(cell.dtype, cell.device).items()
    )
    return Sample(_key(op, comparison), f"{call.expression}, with {given}", _as_case(comparison, after_a_write))


def _fail(cell: Cell, op: Op, comparison: Comparison, error: Exception | None) -> None:
    assert error is not None
    cell.sample = _sample(cell, op, comparison, isinstance(error, Mismatch) and error.after_a_write)
    if not isinstance(error, Mismatch):
        raise error
    # A control's wrong values can then be compared with these.
    cell.built += comparison.built
    if wrong := error.found.wrong:
        raise WrongValues(error.found.message, wrong.values, wrong.right, wrong.tolerance)
    raise AssertionError(error.found.message)


def _as_case(comparison: Comparison, after_a_write: bool) -> str:
    call, names = comparison.call, ", ".join(comparison.call.tensors)
    lines = []
    for name, text in call.tensors.items():
        text = f"cell.build({text})" if name in comparison.places else text
        lines.append(f"{name} = {text}{'.requires_grad_()' * (name in comparison.with_gradient)}")
    function = f"lambda {names}: {call.expression}"
    if after_a_write:
        lines += [f"result = cell.run({function}, {names})", f"overwrite(cell, {comparison.places[0]})"]
        lines.append("cell.assert_agrees(result, 'the result')")
    else:
        lines.append(f"cell.assert_matches_dense({function}, {names})")
    body = (
        "".join(f"    {line}\n" for line in lines)
        .replace("dtype=dtype", "dtype=cell.dtype")
        .replace("=device", "=cell.device")
    )
    return "\n".join([*IMPORTS, "from torchconform.checks import overwrite", "def test_sample(cell):", body])
