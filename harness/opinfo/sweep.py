"""All the samples of one op. Each is tried, and the worst is then run again for the trial to see."""

import contextlib
import inspect
import json
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import SkipTest

from torchconform.checks import WrongValues
from torchconform.opinfo.comparing import Comparison, Mismatch, NoTest, gradients_of
from torchconform.opinfo.samples import IMPORTS, SEED, Op
from torchconform.plan.modes import abilities
from torchconform.trial import building
from torchconform.trial.cell import Cell
from torchconform.trial.exceptions import UNANSWERED, Owner, Owners, looks_like_refusal, op_given_to, refused_op
from torchconform.trial.observer import short_location
from torchconform.verdict.records import Sample


def sweep(cell: Cell, op: Op) -> None:
    """A wrong result comes before an exception. A refusal counts only if no sample gave a result."""
    first: dict[str, Comparison] = {}
    for comparison in [_from_key(cell, op)] if cell.only_sample else _comparisons(cell, op):
        # An operator would only hide the same refusal in a TypeError.
        if comparison.call.expression.startswith("operator.") and "refused" in first:
            continue
        first.setdefault(outcome := _outcome(cell, comparison), comparison)
        if outcome == "wrong":
            break
    if "right" in first:
        cell.compared.add("tensors")
    worst = first.get("wrong") or first.get("raised") or (None if "right" in first else first.get("refused"))
    if worst:
        _run_again(cell, op, worst)
    elif "right" not in first:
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


def _outcome(cell: Cell, comparison: Comparison) -> str:
    try:
        comparison.run(contextlib.nullcontext)
    except NoTest:
        return "untried"
    except Mismatch:
        return "wrong"
    except Exception as error:
        # An operator's TypeError may hide a crash, which only a closer look at the whole trial can tell.
        is_in_doubt = isinstance(error, TypeError) and not UNANSWERED.search(str(error))
        if is_in_doubt or not looks_like_refusal(error, cell.owners):
            return "raised"
        cell.refused_op = cell.refused_op or refused_op(error, cell.owners)
        return "refused"
    return "right"


def _run_again(cell: Cell, op: Op, comparison: Comparison) -> None:
    call, handler = comparison.call, _Handler(cell.owners)
    shapes = {name: list(tensor.shape) for name, tensor in call.inputs(cell.dtype, cell.device).items()}
    given = ", ".join(
        f"{name} {'the subject' if name in comparison.places else 'plain'} {shapes[name]}" for name in shapes
    )
    cell.sample = Sample(
        _key(op, comparison), f"{call.expression}, with {given}", IMPORTS, _statements(comparison, None)
    )
    try:
        comparison.run(contextlib.nullcontext if cell.is_compiled else handler.watching)
    except Mismatch as mismatch:
        # Every op that goes wrong in one way in one handler is one finding.
        cause = mismatch.kind + (f", at {handler.place}" if handler.place else "")
        cell.sample = cell.sample._replace(statements=_statements(comparison, mismatch), cause=cause)
        # A control's wrong values can then be compared with these.
        cell.built += comparison.built
        found = mismatch.found
        if found.wrong:
            raise WrongValues(found.message, found.wrong.values, found.wrong.tolerance) from None
        raise AssertionError(found.message) from None
    raise RuntimeError("the sample failed once, and not when it ran again")


class _Handler:
    """Finds the line at which the subject answers an op: in the innermost of its functions that is given the op."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._depth = self._deepest = 0
        self.place = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event not in ("call", "return") or self._owners(frame) is not Owner.SUBJECT:
            return
        if event == "return" and self._depth >= self._deepest and op_given_to(frame):
            self._deepest, self.place = self._depth, short_location(frame.f_code.co_filename, frame.f_lineno)
        self._depth += 1 if event == "call" else -1


def _statements(comparison: Comparison, mismatch: Mismatch | None) -> str:
    """The body of a repro, which provides `build`, `read`, `run`, `dtype` and `device`."""
    call, places, names = comparison.call, comparison.places, ", ".join(comparison.call.tensors)
    lines = [f"torch.manual_seed({SEED})"]
    lines += [
        f"{name} = build({text})" if name in places else f"{name} = {text}" for name, text in call.tensors.items()
    ]
    lines += [f"dense_{name} = read({name})" for name in call.tensors]
    lines += [f"{name}.requires_grad_(), dense_{name}.requires_grad_()" for name in comparison.with_gradient]
    dense_names = ", ".join(f"dense_{name}" for name in call.tensors)
    lines += [f"op = lambda {names}: {call.expression}", f"actual, expected = run(op)({names}), op({dense_names})"]
    if comparison.with_gradient:
        lines[:0] = [inspect.getsource(gradients_of)]
        wanted = ", ".join(comparison.with_gradient), ", ".join(f"dense_{name}" for name in comparison.with_gradient)
        lines.append(
            "actual, expected = [actual, gradients_of(actual, [{}])], [expected, gradients_of(expected, [{}])]".format(
                *wanted
            )
        )
    if mismatch and mismatch.after_a_write:
        lines.append(f"{places[0]}.copy_(build(3 * torch.randn_like(dense_{places[0]})))")
        lines.append(f"dense_{places[0]}.copy_(read({places[0]}))")
    if mismatch:
        tolerance = mismatch.found.wrong.tolerance if mismatch.found.wrong else 1e-2
        bounds = f"rtol={tolerance:.1g}, atol={tolerance:.1g}, equal_nan=True"
        lines.append(f"torch.testing.assert_close(read([actual, {names}]), read([expected, {dense_names}]), {bounds})")
    return "\n".join(lines)
