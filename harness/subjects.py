"""What a subject is. Importing this does not import torch."""

# cloudpickle would evaluate the annotations of a builder, and torch is not imported here.
from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from torchconform.reports.format.uses import USES

if TYPE_CHECKING:
    import torch

DEVICES = ("cpu", "cuda")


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
        package: The distribution whose version goes into the report. None takes the one that defines the subclass.
        uses: What it promises to be good for. Only the general cases and those uses' cases then run, and a use
            that is blocked fails the run. An empty list is for a subclass that is no weight. None runs every case.
        devices: The devices that it works on. Its cells on another are `not_run`.
        ranks: Above one, each case runs in that many processes, which share a process group.
        join: For a subclass that takes no plain operand. Given one, and the subclass that it is about to meet,
            it returns what to use in its place.
        convert: What `from_model` was given.
        is_layer: Judge the converted layer, and not its weight. That is found out, unless the weight has the dense
            shape, reads back, and is still not what the layer computes with.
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
    devices: Collection[str] = DEVICES
    ranks: int = 1
    join: Callable[[torch.Tensor, Any], torch.Tensor] | None = None
    convert: Callable[[torch.nn.Module], object] | None = None
    is_layer: bool = False

    @classmethod
    def from_model(cls, convert: Callable[[torch.nn.Module], object], **fields: Any) -> Subject:
        """`convert` changes the nn.Linear layers of a model in place, or returns the converted model."""

        def build(dense: torch.Tensor) -> torch.Tensor:
            from torchconform.layers import converted_weight

            return converted_weight(convert, dense)

        return cls(build, convert=convert, **{"shapes": lambda shape: len(shape) == 2, **fields})

    def __post_init__(self) -> None:
        for name, (is_right, wanted) in _FIELDS.items():
            value = getattr(self, name)
            if not (value is None and self.__dataclass_fields__[name].default is None) and not is_right(value):
                raise ValueError(f"Subject's {name} must be {wanted}, not {value!r}")
        if self.is_layer and not self.convert:
            raise ValueError("Subject's is_layer goes with Subject.from_model")


def _list_of(is_item: Callable[[Any], bool], least: int = 1) -> Callable[[Any], bool]:
    def check(value: Any) -> bool:
        return (
            isinstance(value, Collection)
            and not isinstance(value, str)
            and len(value) >= least
            and all(map(is_item, value))
        )

    return check


# For each field, its check, and what the message asks for.
_FIELDS: dict[str, tuple[Any, str]] = {
    "build": (callable, "a function from a dense tensor to the subclass"),
    "read": (callable, "a function such as lambda t: t.dequantize()"),
    "dtypes": (_list_of(lambda item: hasattr(item, "is_floating_point")), "a list such as [torch.bfloat16]"),
    "shapes": (callable, "a function such as lambda shape: len(shape) == 2"),
    "tolerance": (lambda value: isinstance(value, Real) and 0 <= float(value) < 1, "a number from 0 to below 1"),
    "max_error": (lambda value: isinstance(value, Real) and float(value) >= 0, "a number that is not negative"),
    "trainable": (lambda value: isinstance(value, bool), "True, False or None"),
    "package": (lambda value: isinstance(value, str), "the name of a distribution"),
    "uses": (_list_of(lambda item: item in list(USES), least=0), f"a list of names from {', '.join(USES)}"),
    "devices": (_list_of(lambda item: item in DEVICES), f"a list of names from {', '.join(DEVICES)}"),
    "ranks": (lambda value: type(value) is int and 1 <= value <= 16, "a whole number from 1 to 16"),
    "join": (callable, "a function of a plain operand and the subclass"),
    "convert": (callable, "a function that converts a model"),
    "is_layer": (lambda value: isinstance(value, bool), "True or False"),
}
