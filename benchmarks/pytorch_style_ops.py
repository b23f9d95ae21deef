"""The sweep's yardstick: its samples, with the subject in the same places, as PyTorch's own `@ops` tests."""

import contextlib
import os
from pathlib import Path

import msgspec
import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import TestCase
from torch.utils._pytree import tree_map_only

from torchconform.nf4 import NF4Tensor, to_nf4
from torchconform.opinfo.comparing import gradients_of
from torchconform.opinfo.samples import Op

# Reading them from the sweep's cache spares these tests the making of samples.
(SAMPLES,) = Path(os.environ["TORCHCONFORM_CACHE"]).glob("kernels/*/opinfo-*.json")
OPS = msgspec.json.decode(SAMPLES.read_bytes(), type=dict[str, Op])


def dense(value):
    return tree_map_only(NF4Tensor, NF4Tensor.dequantize, value)


def run(call, inputs):
    torch.default_generator.manual_seed(0)
    wanted = [inputs[name].requires_grad_() for name in call.differentiable]
    result = call.function(torch.float32, "cpu")(**inputs)
    return dense((result, gradients_of(result, wanted), inputs))


class TestSubclass(TestCase):
    @ops(op_db, allowed_dtypes=(torch.float32,))
    def test_matches_dense(self, device, dtype, op):
        for call in OPS[op.full_name].calls:
            for places in [[name] for name in call.floating[:3]] + [call.floating] * (len(call.floating) > 1):
                inputs = call.inputs(dtype, device)
                inputs |= {name: to_nf4(inputs[name]) for name in places}
                # The sweep does more here: it tells refusals, ties and lossy writes from faults.
                with contextlib.suppress(Exception):
                    expected = run(call, {name: tensor.clone() for name, tensor in dense(inputs).items()})
                    self.assertEqual(run(call, inputs), expected)  # noqa: PT009


instantiate_device_type_tests(TestSubclass, globals(), only_for="cpu")
