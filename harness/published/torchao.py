"""torchao's weights for inference and for training, and its optimizers' states."""

from typing import Any

from torchconform.subjects import Subject


def nf4(dense: Any) -> Any:
    """torchao's NF4Tensor, for QLoRA."""
    from torchao.quantization.quantize_.workflows import to_nf4

    # Its default blocks take only multiples of 16,384 values.
    return to_nf4(dense) if dense.numel() % 16384 == 0 else to_nf4(dense, 16, 4)


def original_weight(tensor: Any) -> Any:
    return tensor.get_original_weight()


def int8(model: Any) -> None:
    """torchao's int8 weight, with a scale to a row."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


def int8_dynamic(model: Any) -> None:
    """torchao's int8 weight that also quantizes its input."""
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model, Int8DynamicActivationInt8WeightConfig())


def intx(model: Any) -> None:
    """torchao's unpacked int4 weight, in groups of 32."""
    import torch
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))  # type: ignore[attr-defined]


def intx_dynamic(model: Any) -> None:
    """torchao's unpacked int4 weight that quantizes its input to int8."""
    import torch
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))  # type: ignore[attr-defined]


def float8(model: Any) -> None:
    """torchao's float8 weight, with a scale to a row."""
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    quantize_(model, Float8WeightOnlyConfig())


def float8_dynamic(model: Any) -> None:
    """torchao's float8 weight that also quantizes its input."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, quantize_

    quantize_(model, Float8DynamicActivationFloat8WeightConfig())


def int4(model: Any) -> None:
    """torchao's packed int4 weight, which also needs the package mslk."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    quantize_(model, Int4WeightOnlyConfig())


def int4_tiled(model: Any) -> None:
    """torchao's tile-packed int4 weight."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    quantize_(model, Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"))


def mx(model: Any) -> None:
    """torchao's MXFP8 weight and input, with emulated kernels."""
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.quantization import quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    quantize_(model, MXDynamicActivationMXWeightConfig(kernel_preference=KernelPreference.EMULATED))


def nvfp4(model: Any) -> None:
    """torchao's NVFP4 weight."""
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
    from torchao.quantization import quantize_

    quantize_(model, NVFP4WeightOnlyConfig())


def int8_training(model: Any) -> None:
    """torchao's int8 weight that trains, and rounds its updates at random."""
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model, int8_weight_only_quantized_training())


def bitnet(model: Any) -> None:
    """torchao's BitNet training, which computes with ternary weights."""
    from torchao.prototype.quantized_training import bitnet_training
    from torchao.quantization import quantize_

    quantize_(model, bitnet_training())


def float8_training(model: Any) -> None:
    """torchao's float8 training, with a float8 all-gather and emulated kernels."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))


def state_8bit(dense: Any) -> Any:
    """The state of torchao's 8-bit optimizers."""
    from torchao.optim.subclass_8bit import OptimState8bit

    return OptimState8bit.zeros(dense.shape, device=dense.device, dtype=dense.dtype).copy_(dense.detach())


def state_4bit(dense: Any) -> Any:
    """The state of torchao's 4-bit optimizers."""
    from torchao.optim.subclass_4bit import OptimState4bit

    return OptimState4bit.zeros(dense.shape, device=dense.device, dtype=dense.dtype).copy_(dense.detach())


def state_fp8(dense: Any) -> Any:
    """The state of torchao's float8 optimizers."""
    from torchao.optim.subclass_fp8 import OptimStateFp8

    return OptimStateFp8.zeros(dense.shape, device=dense.device, dtype=dense.dtype).copy_(dense.detach())


def _from_model(convert: Any, **fields: Any) -> Subject:
    return Subject.from_model(convert, package="torchao", **fields)


def _state(build: Any) -> Subject:
    # The optimizers keep any other state dense.
    return Subject(
        build, shapes=lambda shape: shape.numel() >= 4096 and shape.numel() % 256 == 0, package="torchao", uses=[]
    )


# These configurations also take the experts of a mixture, and convolutions.
_ANY_RANK = {"shapes": lambda shape: len(shape) >= 2}
SUBJECTS = {
    "torchao-nf4": Subject(nf4, read=original_weight, package="torchao"),
    "torchao-int8": _from_model(int8, **_ANY_RANK),
    "torchao-int8-dynamic": _from_model(int8_dynamic, tolerance=0.02),
    "torchao-intx": _from_model(intx),
    "torchao-intx-dynamic": _from_model(intx_dynamic, tolerance=0.02),
    "torchao-float8": _from_model(float8, **_ANY_RANK),
    "torchao-mx": _from_model(mx, tolerance=0.06),
    "torchao-nvfp4": _from_model(nvfp4),
    "torchao-int8-training": _from_model(int8_training, trainable=True),
    "torchao-bitnet": _from_model(bitnet, is_layer=True, tolerance=0.02, max_error=0.6),
    "torchao-float8-training": _from_model(float8_training, is_layer=True, tolerance=0.1),
    "torchao-state-8bit": _state(state_8bit),
    "torchao-state-4bit": _state(state_4bit),
    "torchao-state-fp8": _state(state_fp8),
    "torchao-float8-dynamic": _from_model(float8_dynamic, tolerance=0.06, devices=["cuda"]),
    "torchao-int4": _from_model(int4, devices=["cuda"]),
    "torchao-int4-tiled": _from_model(int4_tiled, devices=["cuda"]),
}
