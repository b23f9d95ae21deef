"""bitsandbytes' layers. Their parameters are packed bytes, so it is the layers that are judged."""

from typing import Any

from torchconform.subjects import Subject


def replace_layers(model: Any, make: Any) -> None:
    import torch

    for name, old in list(model.named_modules()):
        if isinstance(old, torch.nn.Linear):
            new = make(old.in_features, old.out_features, old.bias is not None, old.weight.dtype).to(old.weight.dtype)
            new.load_state_dict(old.state_dict())
            # Moving it is what quantizes it.
            model.set_submodule(name, new.to(old.weight.device))


def nf4(model: Any) -> None:
    """bitsandbytes' Linear4bit with NF4, stored in the model's dtype as FSDP needs it."""
    from bitsandbytes.nn import Linear4bit

    replace_layers(
        model, lambda inputs, outputs, bias, dtype: Linear4bit(inputs, outputs, bias, dtype, True, "nf4", dtype)
    )


def fp4(model: Any) -> None:
    """bitsandbytes' Linear4bit with its defaults: FP4, stored as uint8."""
    from bitsandbytes.nn import Linear4bit

    replace_layers(model, Linear4bit)


def int8(model: Any) -> None:
    """bitsandbytes' Linear8bitLt, which also quantizes its input."""
    from bitsandbytes.nn import Linear8bitLt

    replace_layers(
        model, lambda inputs, outputs, bias, dtype: Linear8bitLt(inputs, outputs, bias, has_fp16_weights=False)
    )


SUBJECTS = {
    "bitsandbytes-nf4": Subject.from_model(nf4, package="bitsandbytes"),
    "bitsandbytes-fp4": Subject.from_model(fp4, package="bitsandbytes"),
    "bitsandbytes-int8": Subject.from_model(int8, package="bitsandbytes", tolerance=0.02),
}
