"""Building the subject for a case, and reading it back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import SkipTest

import torch
import torch.nn.functional as F

from torchconform import layers
from torchconform.checks import is_plain
from torchconform.published.pytorch import clone
from torchconform.subjects import Subject, dequantize
from torchconform.trial.exceptions import Declined, NeedsAWeight, RuledOut, is_deliberate
from torchconform.trial.joining import Joining
from torchconform.trial.modes import never_start_at
from torchconform.trial.owners import Owners

NOT_PLAIN = "reading the value back gave a"


def read(subject: Subject, tensor: torch.Tensor) -> torch.Tensor:
    """The values of a plain tensor or of the subject, as a fresh plain tensor."""
    with torch.no_grad():
        try:
            values = tensor if is_plain(tensor) else reader(subject, tensor)(tensor)
        except NotImplementedError as error:
            # No op of the case's was refused, and what the last one gave cannot be checked.
            what = f"a {type(tensor).__name__} of shape {list(tensor.shape)}"
            raise RuntimeError(f"{what} cannot be read back: {error}") from error
        assert is_plain(values), f"{NOT_PLAIN} {type(values).__name__}"
        return values.detach().to(tensor.dtype, memory_format=torch.contiguous_format, copy=True)


def reader(subject: Subject, tensor: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    """A subclass that only has __torch_function__ holds its values itself, and needs no dequantize()."""
    inherited = all(
        getattr(type(tensor), name, None) is getattr(torch.Tensor, name)
        for name in ("dequantize", "__torch_dispatch__")
    )
    return as_plain if subject.read is dequantize and inherited else subject.read


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def read_layer(subject: Subject, layer: Any, features: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    """The values that a layer multiplies by."""
    if subject.is_layer and not _is_dense_layer(layer):
        return layers.weight_from_outputs(layer, features, dtype, device)
    return read(subject, layer.weight)


def _is_dense_layer(layer: torch.nn.Module) -> bool:
    return type(layer) is torch.nn.Linear and is_plain(layer.weight)


def convert(subject: Subject, model: torch.nn.Module, owners: Owners) -> torch.nn.Module:
    """The model with the subject in its linear layers. Raises `Declined` if it takes none of them."""
    dense_layers = layers.linear_layers(model)
    if not dense_layers:
        raise ValueError("the model has no nn.Linear to convert")
    if not subject.convert:
        _give_weights(subject, list(dense_layers.values()), owners)
        return model
    weights = [layer.weight for layer in dense_layers.values()]
    _require_that_it_takes(
        subject, next((w for w in weights if not subject.shapes or subject.shapes(w.shape)), weights[0])
    )
    before = {name: _types(layer) for name, layer in dense_layers.items()}
    with _declining(owners):
        model = layers.converted(subject.convert, model)
    changed = [layer for name in dense_layers if _types(layer := model.get_submodule(name)) != before[name]]
    if not changed:
        raise Declined("it declines this input: converting leaves the layer as it is")
    for layer in changed:
        owners.add_layer(layer)
    return model


def convert_and_read(
    subject: Subject, model: torch.nn.Module, owners: Owners
) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    """A converted copy of the model, and the values that each of its linear layers multiplies by."""

    def converted() -> torch.nn.Module:
        return convert(subject, copy.deepcopy(model), owners)

    def weights(of: torch.nn.Module) -> list[torch.Tensor]:
        return [
            read_layer(subject, of.get_submodule(name), dense.in_features, dense.weight.dtype, dense.weight.device.type)
            for name, dense in layers.linear_layers(model).items()
        ]

    values = weights(first := converted())
    # A layer is read by running it, and a first call may change it. So the case gets one that has never run,
    # unless converting gives other values each time.
    is_fresh_as_good = subject.is_layer and all(map(is_same, values, weights(converted()), strict=True))
    return converted() if is_fresh_as_good else first, values


def _types(layer: torch.nn.Module) -> tuple[type, type]:
    return type(layer), type(getattr(layer, "weight", None))


def _give_weights(subject: Subject, dense_layers: list[torch.nn.Linear], owners: Owners) -> None:
    """A layer that the subject declines stays dense."""
    declined = []
    for layer in dense_layers:
        try:
            layer.weight = torch.nn.Parameter(build(subject, layer.weight.detach(), owners), requires_grad=False)
        except Declined as error:
            declined.append(error)
    if len(declined) == len(dense_layers):
        raise declined[0]


def _require_that_it_takes(subject: Subject, source: torch.Tensor) -> None:
    if subject.dtypes is not None and source.dtype not in subject.dtypes:
        raise RuledOut(f"the subject does not take {source.dtype}")
    if subject.shapes is not None and not subject.shapes(source.shape):
        raise RuledOut(f"the subject does not take the shape {list(source.shape)}")


@contextmanager
def _declining(owners: Owners) -> Iterator[None]:
    try:
        with _global_state_kept():
            yield
    except Exception as error:
        if not is_deliberate(error, owners):
            raise
        raise Declined(f"it declines this input: {type(error).__name__}: {error}") from error


def build(subject: Subject, source: torch.Tensor, owners: Owners) -> torch.Tensor:
    """Raises `Declined` if the subject chooses not to take this source. A crash in its builder is passed on."""
    if subject.is_layer:
        raise NeedsAWeight
    _require_that_it_takes(subject, source)
    before = source.detach().clone()
    try:
        with _declining(owners):
            tensor = subject.build(source)
    except Declined:
        assert is_same(source, before), "the builder declined its source, but changed it first"
        raise
    assert isinstance(tensor, torch.Tensor), f"the builder returned a {type(tensor).__name__}"
    for name in ("shape", "dtype", "device"):
        given, got = getattr(source, name), getattr(tensor, name)
        assert got == given, f"built from a tensor of {name} {given}, the subject has {name} {got}"
    if is_plain(tensor) and subject.read is not clone:
        raise Declined("it declines this input: the builder returns a plain tensor")
    owners.add(type(tensor))
    return tensor


@contextmanager
def _global_state_kept() -> Iterator[None]:
    """A builder that turned gradients off, or a module that it imports, would do so for the twin as well."""
    dtype, in_inference_mode = torch.get_default_dtype(), torch.is_inference_mode_enabled()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_default_dtype(dtype)
        keep_full_precision()
    assert torch.is_inference_mode_enabled() == in_inference_mode, "the builder enters inference mode, and stays in it"


def seed_generators(seed: int, device: str) -> None:
    """torch.manual_seed takes half a millisecond, since it formats the stack for each device that is not there."""
    torch.default_generator.manual_seed(seed)
    if device == "cuda":
        torch.cuda.manual_seed(seed)


def keep_full_precision() -> None:
    """Some libraries turn TF32 on, whose products err by far more than float32's tolerance."""
    torch.set_float32_matmul_precision("highest")
    torch._C._set_cudnn_allow_tf32(False)


def assert_informative(values: torch.Tensor, source: torch.Tensor) -> None:
    """A weight that reads back as all NaN or all zeros would agree with its twin whatever an op does."""
    if source.is_meta or source.numel() < 64 or values.amin() < values.amax():
        return
    if source.isfinite().all() and source.amin() < 0 < source.amax():
        finite = values[values.isfinite()]
        found = f"only the value {finite[0]:g}" if finite.numel() else "no finite value"
        assert finite.numel() and finite.amin() < finite.amax(), (  # noqa: PT018
            f"built from varied values, the subject reads back with {found}, so nothing can be compared"
        )


def require_gradients(subject: Subject, dtype: torch.dtype, device: str, owners: Owners) -> None:
    """End the case unless the subject receives gradients. What is raised while that is found out is passed on."""
    if subject.trainable is not None:
        if not subject.trainable:
            raise RuledOut("the subject is not trainable")
        return
    source = torch.ones(128, 128, dtype=dtype, device=device).tril()
    # One that keeps its source's requires_grad promises a gradient, and is held to that.
    if build(subject, source.clone().requires_grad_(), owners).requires_grad:
        return
    weight = build(subject, source, owners).requires_grad_()
    with joining(subject, dtype, device):
        output = F.linear(torch.ones_like(source), weight)
        if output.requires_grad:
            (output * 2).sum().backward()
    if weight.grad is None:
        raise SkipTest("the subject receives no gradient")


def joining(subject: Subject, dtype: torch.dtype, device: str) -> AbstractContextManager[object]:
    if not subject.join:
        return nullcontext()
    never_start_at(Joining.__torch_function__)
    return Joining(subject.join, type(subject.build(torch.ones(128, 128, dtype=dtype, device=device))))


def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_meta or torch.equal(first, second):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
