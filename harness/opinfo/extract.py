"""From PyTorch's OpInfo database to `samples.Op`. This runs in a process of its own."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from torchconform.opinfo.samples import SEED, Call, Op, Variant
from torchconform.opinfo.spelling import call_source, tensor_source
from torchconform.reports.files import write_atomically

# Of an op's samples, this many are looked at, and this many kept as they are.
SEEN, KEPT = 256, 8
# Block formats take few of the samples' shapes, and every subject takes a square of this side.
SIDE = 128
MOST_VALUES, MOST_FLOPS = 2**18, 2**25
LONGEST_EXPRESSION = 500
Resize = Callable[[torch.Size, int], tuple[int, ...]]
# The ways to enlarge a sample: to a matrix, to at most a matrix, and in the last two dimensions.
RESIZES: list[Resize] = [
    lambda shape, side: (side, side),
    lambda shape, side: (side,) * min(len(shape), 2),
    lambda shape, side: (*shape[:-2], *(side,) * min(len(shape), 2)),
]


def main(path: str) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    # OpInfo seeds every device before each sample, which would take most of the time.
    torch.manual_seed = torch.default_generator.manual_seed
    ops = {info.full_name: _op(info) for info in op_db}
    write_atomically(Path(path), [msgspec.json.encode(ops).decode()])


def _op(info: Any) -> Op:
    calls = _calls(info)
    # OpInfo on torch 2.11 has no such field.
    is_undefined = getattr(info, "has_nondeterministic_output", False)
    return Op(calls, is_undefined or any(map(_gives_uninitialised_memory, calls[:2])))


def _gives_uninitialised_memory(call: Call) -> bool:
    def count_nan(deterministic: bool) -> int:
        # Deterministic mode fills each new empty tensor with NaN.
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        parts = [t for t in tree_leaves(_run(call)[0]) if isinstance(t, torch.Tensor) and t.layout == torch.strided]
        return sum(int(part.isnan().sum()) for part in parts)

    return count_nan(True) > count_nan(False)


def _calls(info: Any) -> list[Call]:
    if not info.supports_dtype(torch.float32, "cpu"):
        return []
    torch.manual_seed(SEED)
    samples = _varied(list(itertools.islice(info.sample_inputs("cpu", torch.float32), SEEN)))
    small = [(sample, None) for sample in samples[:KEPT]]
    large = itertools.islice(filter(None, (_enlarged(info, sample) for sample in samples[: 2 * KEPT])), 2)
    calls: list[Call] = []
    for group in (small, large):
        tried = set[str]()
        for sample, resize in group:
            # The other variants add little to the function, so one small and one large sample do for each.
            for call in _variants(info, sample, resize, skip=tried - {"function"}):
                tried.add(call.variant)
                calls += [call] if call not in calls else []
    return calls


def _tensors(sample: Any) -> list[torch.Tensor]:
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())


def _varied(samples: list[Any]) -> list[Any]:
    """Those that the subject can take part in. One of each way to call the op comes first, and then each rank."""
    groups: dict[object, list[Any]] = {}
    for sample in samples:
        tensors = _tensors(sample)
        floating = [tensor for tensor in tensors if tensor.dtype == torch.float32]
        if floating and all(tensor.layout == torch.strided for tensor in tensors):
            given = [key for key, value in sample.kwargs.items() if value is not None and value is not False]
            groups.setdefault((tuple(map(type, sample.args)), *given), []).append((sample, floating[0]))
    for members in groups.values():
        ranks = [tensor.dim() if tensor.count_nonzero() > 1 else -1 for _, tensor in members]
        places = sorted(range(len(ranks)), key=lambda i: (ranks[i] < 0, ranks[:i].count(ranks[i]), abs(ranks[i] - 2)))
        members[:] = [members[place][0] for place in places]
    return [sample for row in itertools.zip_longest(*groups.values()) for sample in row if sample is not None]


def _enlarged(info: Any, sample: Any) -> tuple[Any, Resize] | None:
    for resize in RESIZES:
        # An eighth of the side first, since some ops' results and work grow with its fourth power.
        if all(_is_cheap(_call("function", info.op, sample, resize, SIDE // shrink), shrink) for shrink in (8, 1)):
            return sample, resize
    return None


def _is_cheap(call: Call | None, shrink: int) -> bool:
    if call is None:
        return False
    with FlopCounterMode(display=False) as counter:
        tensors = [part for part in tree_leaves(_run(call)) if isinstance(part, torch.Tensor)]
    values = sum(tensor.numel() for tensor in tensors)
    return values * shrink**2 <= MOST_VALUES and counter.get_total_flops() * shrink**3 <= MOST_FLOPS


def _variants(info: Any, sample: Any, resize: Resize | None, skip: set[str]) -> Iterator[Call]:
    if not (plain := _call("function", info.op, sample, resize)):
        return
    yield plain
    others: list[tuple[Variant, Any]] = [("method", info.method_variant), ("operator", info.operator_variant)]
    if not sample.broadcasts_input:
        others += [("in place", info.inplace_variant), ("in place", info.inplace_operator_variant)]
    for variant, function in others:
        if function and variant not in skip and (call := _call(variant, function, sample, resize)):
            yield from [call] * (call.expression != plain.expression)
    if info.supports_out and "out" not in skip:
        yield from _with_out(plain)
    if info.supports_autograd and "gradient" not in skip:
        yield from _with_gradient(plain)


def _call(variant: Variant, function: Any, sample: Any, resize: Resize | None, side: int = SIDE) -> Call | None:
    """None unless the text, on plain tensors, does what OpInfo's own function does."""
    originals, call = _tensors(sample), Call(variant, "", {}, [], [])
    for index, tensor in enumerate(originals):
        # Indices stay as they are: made-up ones can crash an op that trusts them.
        grows = resize and tensor.dtype in (torch.float32, torch.bool) and (tensor.dim() or index == 0)
        call.tensors[f"t{index}"] = tensor_source(tensor, resize(tensor.shape, side) if resize and grows else None)
        call.floating += [f"t{index}"] * (tensor.dtype == torch.float32)

    def with_fresh_tensors(use: Callable[..., Any]) -> Any:
        fresh = call.inputs(torch.float32, "cpu")
        by_original = dict(zip(map(id, originals), fresh.values(), strict=True))
        given = (sample.input, *sample.args), sample.kwargs
        return use(
            *tree_map_only(torch.Tensor, lambda t: by_original[id(t)], given), {id(t): n for n, t in fresh.items()}
        )

    with contextlib.suppress(Exception):
        call.expression = with_fresh_tensors(lambda *given: call_source(function, *given))
        expected = with_fresh_tensors(lambda arguments, keywords, names: function(*arguments, **keywords))
        shapes = [
            tree_map_only(torch.Tensor, torch.Tensor.size, tree_leaves(side)) for side in (_run(call)[0], expected)
        ]
        if len(call.expression) <= LONGEST_EXPRESSION and repr(shapes[0]) == repr(shapes[1]):
            call.floating = [name for name in call.floating if name in call.expression]
            return call if call.floating else None
    return None


def _run(call: Call) -> tuple[Any, dict[str, torch.Tensor]]:
    inputs = call.inputs(torch.float32, "cpu")
    for name in call.differentiable:
        inputs[name].requires_grad_()
    return call.function(torch.float32, "cpu")(**inputs), inputs


def _with_out(plain: Call) -> Iterator[Call]:
    result, _ = _run(plain)
    if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and result.numel():
        tensors = plain.tensors | {"out": tensor_source(torch.tensor([-1.0, 1.0]), tuple(result.shape))}
        call = Call("out", f"{plain.expression.removesuffix(')')}, out=out)", tensors, [*plain.floating, "out"], [])
        with contextlib.suppress(Exception):
            result, inputs = _run(call)
            yield from [call] * (result is inputs["out"])


def _with_gradient(plain: Call) -> Iterator[Call]:
    # An argument such as a running mean must not require grad.
    for names in (plain.floating, plain.floating[:1]):
        call = replace(plain, variant="gradient", differentiable=names)
        with contextlib.suppress(Exception):
            if any(getattr(part, "requires_grad", False) for part in tree_leaves(_run(call)[0])):
                yield call
            return
