"""Building a subject once, to see that it can be judged at all, and as what."""

import functools
import importlib.metadata
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchconform import layers
from torchconform.checks import is_plain
from torchconform.plan.catalog import DTYPES
from torchconform.plan.selection import SubjectFacts
from torchconform.reports.errors import UsageError
from torchconform.subjects import Subject, dequantize
from torchconform.trial import building
from torchconform.trial.loading import SHAPE, describe_error, load_subject
from torchconform.trial.owners import Owners


def try_subject(name: str, device: str) -> SubjectFacts:
    """Raises `UsageError` unless an ordinary weight can be built in some dtype, and read back."""
    subject, failures = load_subject(name), list[str]()
    dtypes = [dtype for dtype in DTYPES if subject.dtypes is None or getattr(torch, dtype) in subject.dtypes]
    if not dtypes:
        raise UsageError(f"the dtypes of the subject {name} include none of torch.{', torch.'.join(DTYPES)}")
    # A subclass that is no weight promises no use, which is not the same as making no promise.
    promise = () if subject.uses is None else tuple(subject.uses) or ("none",)
    facts = SubjectFacts(
        [], promise, subject.package, subject.ranks, subject.join is not None, is_model=subject.convert is not None
    )
    for dtype in dtypes:
        source = torch.randn(SHAPE, dtype=getattr(torch, dtype), device=device)
        try:
            built = _converted_layer(subject, source) if subject.convert else subject.build(source)
        except BaseException as error:
            failures.append(describe_error(error))
            continue
        # Returning a plain tensor is a way to decline a dtype.
        if is_plain(built) and name != "dense":
            failures.append("it returned a Tensor, not a tensor subclass")
            continue
        if not facts.dtypes:
            facts.is_layer = (_is_a_layer if subject.convert else _is_packed)(name, subject, built, source)
            weight: Any = getattr(built, "weight", None) if subject.convert else built
            facts.holds_its_values = weight is not None and building.reader(subject, weight) is building.as_plain
            facts.package = facts.package or _distribution_of(built)
        facts.dtypes.append(dtype)
    if not facts.dtypes:
        shape = list(SHAPE)
        raise UsageError(f"the subject {name} cannot be built from a {device} tensor of shape {shape}: {failures[0]}")
    return facts


def as_judged(subject: Subject, is_layer: bool) -> Subject:
    """A packed parameter that comes without a layer is given one."""
    if not is_layer:
        return subject
    convert = subject.convert or functools.partial(layers.pack_layers, subject.build, subject.read)
    return replace(subject, convert=convert, is_layer=True)


def _converted_layer(subject: Subject, source: torch.Tensor) -> torch.nn.Module:
    model = torch.nn.Sequential(torch.nn.Linear(*SHAPE[::-1], bias=False, device="meta"))
    model[0].weight = torch.nn.Parameter(source)
    return building.convert(subject, model, Owners(subject.convert)).get_submodule("0")


def _is_a_layer(name: str, subject: Subject, layer: Any, source: torch.Tensor) -> bool:
    """Whether its weight cannot stand for it."""
    weight = getattr(layer, "weight", None)
    is_dense_like = isinstance(weight, torch.Tensor) and (weight.shape, weight.dtype) == (source.shape, source.dtype)
    if is_dense_like and not subject.is_layer and not is_plain(layer.weight.detach()):
        _check_that_it_reads(name, subject, layer.weight)
        return False
    try:
        shape = layers.weight_from_outputs(layer, SHAPE[1], source.dtype, source.device.type).shape
    except Exception as error:
        raise UsageError(f"the converted layer of the subject {name} cannot run: {describe_error(error)}") from error
    if shape != SHAPE:
        raise UsageError(f"the converted layer of the subject {name} has {shape[0]} outputs, and not {SHAPE[0]}")
    return True


def _is_packed(name: str, subject: Subject, tensor: object, source: torch.Tensor) -> bool:
    """Whether it has the shape or the dtype of its codes, and not of its values."""
    if isinstance(tensor, torch.nn.Module):
        raise UsageError(f"the subject {name} returned a module: give a function of a model to Subject.from_model")
    if isinstance(tensor, torch.Tensor) and (tensor.is_nested or tensor.layout != torch.strided):
        kind = "nested" if tensor.is_nested else "sparse"
        raise UsageError(f"the subject {name} cannot be judged: a {kind} tensor has no dense twin that acts as it does")
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"the subject {name} returned a {type(tensor).__name__}, not a tensor subclass")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    # A wrapper chooses its own shape, so there a wrong one is a mistake.
    if is_wrapper and tensor.shape != SHAPE:
        raise UsageError(f"the subject {name} turned the shape {list(SHAPE)} into {list(tensor.shape)}")
    _check_that_it_reads(name, subject, tensor)
    return not is_wrapper and (tensor.shape != SHAPE or not tensor.is_floating_point())


def _check_that_it_reads(name: str, subject: Subject, tensor: torch.Tensor) -> None:
    reader = "dequantize()" if subject.read is dequantize else "its read function"
    advice = "Define dequantize(), or give the Subject a read=..." + (" or is_layer=True" if subject.convert else "")
    try:
        values = building.reader(subject, tensor)(tensor)
    except Exception as error:
        raised = f"{reader} raised {describe_error(error)}"
        raise UsageError(f"cannot read the subject {name} back: {raised}. {advice}") from error
    if not isinstance(values, torch.Tensor) or not is_plain(values):
        kind = type(values).__name__
        raise UsageError(f"cannot read the subject {name} back: {reader} gave a {kind}, not a plain tensor. {advice}")
    if values.shape != SHAPE:
        raise UsageError(f"the subject {name} was built from {list(SHAPE)}, and reads back as {list(values.shape)}")


def _distribution_of(built: Any) -> str | None:
    """The one that defines the subclass, or else the layer."""
    parts = [*built.parameters(), *built.buffers(), built] if isinstance(built, torch.nn.Module) else [built]
    module = next((type(part).__module__ for part in parts if not is_plain(part)), "torch")
    top, file = module.partition(".")[0], Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if top in ("torch", "torchconform", "__main__"):
        return None
    # By file, since several distributions may share a namespace package.
    path = "/".join(file.parts[-module.count(".") - 1 - (file.name == "__init__.py") :])
    for distribution in importlib.metadata.distributions():
        files = f"\n{distribution.read_text('RECORD') or ''}"
        is_editable = ".pth," in files or not files.strip()
        tops = [*(distribution.read_text("top_level.txt") or "").split(), distribution.name] if is_editable else []
        if f"\n{path}," in files or top in (name.replace("-", "_") for name in tops if name):
            return distribution.name
    return None
