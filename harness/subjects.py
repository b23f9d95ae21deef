"""What a subject is, and the built-in ones. Their packages are imported only when they are used."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torchconform.reports.format.uses import USES

if TYPE_CHECKING:
    import torch


def dequantize(tensor: Any) -> torch.Tensor:
    return tensor.dequantize()


@dataclass(frozen=True)
class Subject:
    """A tensor subclass under test.

    Attributes:
        build: Turns a dense tensor into the subclass.
        read: Turns the subclass back into a plain tensor.
        dtypes: The dtypes that it takes. The others are `unsupported`. None tries them all.
        shapes: Says whether it takes a shape. None tries them all.
        tolerance: Relative error allowed in computed results on top of float rounding,
            for a subclass that also quantizes activations.
        max_error: The largest relative error of Gaussian values that are built and read back.
        trainable: Whether it receives gradients. None finds out by trying.
        package: The distribution that it needs. Its version goes into the report.
        uses: What it promises to be good for. Only the general cases and those uses' cases then run, and a use
            that is blocked fails the run. None promises nothing, and runs every case.
    """

    build: Callable[[torch.Tensor], torch.Tensor]
    read: Callable[[Any], torch.Tensor] = dequantize
    dtypes: Collection[torch.dtype] | None = None
    shapes: Callable[[torch.Size], bool] | None = None
    tolerance: float = 0.0
    max_error: float = 0.5
    trainable: bool | None = None
    package: str | None = None
    uses: Collection[str] | None = None

    def __post_init__(self) -> None:
        if self.uses is not None and (isinstance(self.uses, str) or not self.uses or not set(self.uses) <= set(USES)):
            raise ValueError(f"uses must be a list of names from {', '.join(USES)}, not {self.uses!r}")


def clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


def reference_nf4(dense: torch.Tensor) -> torch.Tensor:
    from torchconform.nf4 import to_nf4

    return to_nf4(dense)


def two_tensor(dense: torch.Tensor) -> torch.Tensor:
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(dense.clone(), dense.clone())


def read_two_tensor(tensor: Any) -> torch.Tensor:
    return tensor.a


def torchao_nf4(dense: torch.Tensor) -> torch.Tensor:
    from torchao.quantization.quantize_.workflows import to_nf4

    # Its default blocks take only multiples of 16,384 values.
    return to_nf4(dense) if dense.numel() % 16384 == 0 else to_nf4(dense, 16, 4)


def read_torchao_nf4(tensor: Any) -> torch.Tensor:
    return tensor.get_original_weight()


def torchao_int8(dense: torch.Tensor) -> torch.Tensor:
    from torchao.quantization import PerRow
    from torchao.quantization.quantize_.workflows import Int8Tensor

    return Int8Tensor.from_hp(dense, PerRow())


def torchao_int8_dynamic(dense: torch.Tensor) -> torch.Tensor:
    from torchao.quantization import PerRow
    from torchao.quantization.quantize_.workflows import Int8Tensor, QuantizeTensorToInt8Kwargs

    return Int8Tensor.from_hp(dense, PerRow(), act_quant_kwargs=QuantizeTensorToInt8Kwargs(PerRow()))


def torchao_intx(dense: torch.Tensor) -> torch.Tensor:
    import torch
    from torchao.quantization.quantize_.workflows import IntxUnpackedToInt8Tensor

    return IntxUnpackedToInt8Tensor.from_hp(dense, (1,) * (dense.dim() - 1) + (32,), torch.int4)  # type: ignore[attr-defined]


def torchao_float8(dense: torch.Tensor) -> torch.Tensor:
    from torchao.quantization.quantize_.workflows import Float8Tensor

    return Float8Tensor.from_hp(dense)


def quanto_int8(dense: torch.Tensor) -> torch.Tensor:
    from optimum.quanto import AbsmaxOptimizer, qint8, quantize_weight

    return quantize_weight(dense, qint8, 0, AbsmaxOptimizer()(dense, qint8, 0))


BUILT_IN = {
    "nf4": Subject(reference_nf4),
    "dense": Subject(clone, read=clone, trainable=True),
    "two-tensor": Subject(two_tensor, read=read_two_tensor, trainable=True),
    "torchao-nf4": Subject(torchao_nf4, read=read_torchao_nf4, package="torchao"),
    "torchao-int8": Subject(torchao_int8, package="torchao"),
    "torchao-int8-dynamic": Subject(torchao_int8_dynamic, tolerance=0.02, package="torchao"),
    "torchao-intx": Subject(torchao_intx, package="torchao"),
    "torchao-float8": Subject(torchao_float8, package="torchao"),
    "quanto-int8": Subject(quanto_int8, package="optimum-quanto"),
}
