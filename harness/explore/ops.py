"""The ops that programs are made of. Each returns the source of one expression.

An op may return a call that a plain tensor rejects: the generator then leaves it out.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchconform.explore.generate import Picker

DTYPES = ("torch.float32", "torch.bfloat16", "torch.float16")
# With fewer rows, the relative error of a product varies too much for a tight bound.
ROWS = 64


class Op(NamedTuple):
    source: Callable[[Picker], str]
    # exact: no value changes. rounded: to another dtype. product: a result that no later step uses.
    # write: stores values, which a quantized tensor does lossily.
    kind: str
    compiled: bool


OPS: dict[str, Op] = {}


def op(kind: str, compiled: bool = True) -> Callable[[Callable[[Picker], str]], None]:
    return lambda source: OPS.__setitem__(source.__name__, Op(source, kind, compiled))


@op("exact")
def transpose(pick: Picker) -> str:
    t = pick.tensor()
    reversed_dims = tuple(reversed(range(len(t.shape))))
    return pick.one(f"{t}.t()", f"{t}.transpose(0, -1)", f"{t}.mT", f"{t}.permute({reversed_dims})")


@op("exact")
def reshape(pick: Picker) -> str:
    t = pick.tensor()
    shape = pick.one((-1,), (128, -1), (-1, 64), (2, -1, 128), (-1, 17), tuple(reversed(t.shape)))
    return f"{t}.{pick.one('view', 'reshape')}({shape})"


@op("exact")
def slicing(pick: Picker) -> str:
    t = pick.tensor()
    dim = pick.dim(t)
    half = t.shape[dim] // 2
    part = pick.one(f"{half}:", f":{half}", "3:", "1:-2", "::2", ":")
    return f"{t}[{':, ' * dim}{part}]"


@op("exact")
def narrow(pick: Picker) -> str:
    t = pick.tensor()
    dim = pick.dim(t)
    return f"{t}.narrow({dim}, {pick.one(0, 1, t.shape[dim] // 2)}, {t.shape[dim] // 2})"


@op("exact")
def select(pick: Picker) -> str:
    t = pick.tensor()
    return f"{t}.select({pick.dim(t)}, {pick.one(0, 1, -1)})"


@op("exact")
def split(pick: Picker) -> str:
    t = pick.tensor()
    return f"{t}.{pick.one('chunk(2', 'chunk(3', 'split(64')}, dim={pick.dim(t)})[{pick.one(0, -1)}]"


@op("exact")
def unsqueeze(pick: Picker) -> str:
    t = pick.tensor()
    return pick.one(f"{t}.unsqueeze(0)", f"{t}.unsqueeze(-1)", f"{t}.squeeze()", f"{t}.expand({(2, *t.shape)})")


@op("exact")
def detach(pick: Picker) -> str:
    return f"{pick.tensor()}.{pick.one('detach()', 'data')}"


@op("exact")
def clone(pick: Picker) -> str:
    t = pick.tensor()
    return pick.one(f"{t}.clone()", f"torch.clone({t}, memory_format=torch.contiguous_format)", f"{t}.contiguous()")


@op("exact")
def move(pick: Picker) -> str:
    t = pick.tensor()
    return pick.one(f"{t}.to({t}.device, copy=True)", f"{t}.cpu().to({t}.device)")


@op("exact", compiled=False)
def store(pick: Picker) -> str:
    t = pick.tensor()
    return pick.one(f"reloaded({t})", f"copy.deepcopy({t})", f"unpickled({t})")


@op("rounded")
def cast(pick: Picker) -> str:
    t = pick.tensor()
    dtype = pick.one(*(dtype for dtype in DTYPES if dtype != str(t.dtype)))
    return pick.one(f"{t}.to({dtype})", f"{t}.to(dtype={dtype})", f"{t}.to({t}.device, {dtype})")


@op("rounded")
def zeros(pick: Picker) -> str:
    t = pick.tensor()
    return pick.one(f"torch.zeros_like({t})", f"{t}.new_zeros({t.shape})")


@op("write")
def copy(pick: Picker) -> str:
    target = pick.tensor()
    return f"{target}.copy_({pick.source_for(target)})"


@op("write")
def empty_like(pick: Picker) -> str:
    """It is filled at once, since reading it before that would make a run unrepeatable."""
    t = pick.tensor()
    return f"torch.empty_like({t}).copy_({pick.source_for(t)})"


@op("write")
def zero(pick: Picker) -> str:
    return f"{pick.tensor()}.zero_()"


@op("product")
def linear(pick: Picker) -> str:
    w = pick.tensor(dims=2)
    x = pick.dense((*pick.one((ROWS,), (2, ROWS // 2)), w.shape[1]), w.dtype, may_train=True)
    if keyword := pick.one("", ", ", ", bias="):
        return f"F.linear({x}, {w}{keyword}{pick.dense(w.shape[:1], w.dtype)})"
    return f"F.linear({x}, {w})"


@op("product")
def matmul(pick: Picker) -> str:
    w = pick.tensor(dims=2)
    if pick.one(True, False):
        return pick.one("{} @ {}", "torch.mm({}, {})").format(
            pick.dense((ROWS, w.shape[0]), w.dtype, may_train=True), w
        )
    return f"{w} @ {pick.dense((w.shape[1], ROWS), w.dtype, may_train=True)}"
