"""The harness's yardstick: 24 compile checks on torchao's NF4, in PyTorch's own test framework."""

import torch
import torch.nn.functional as F
from torch._inductor.test_case import TestCase
from torch.testing._internal import common_utils
from torchao.quantization.quantize_.workflows import to_nf4


def every_backend_and_dtype(test):
    test = common_utils.parametrize("backend", ["aot_eager", "inductor"])(test)
    return common_utils.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])(test)


@common_utils.instantiate_parametrized_tests
class Compiled(TestCase):
    rows = 128

    def compare(self, function, backend, dtype, trains=False):
        x = torch.randn(8, 128, dtype=dtype, requires_grad=trains)
        weight = to_nf4(torch.randn(self.rows, 128, dtype=dtype))
        eager, compiled = function(x, weight), torch.compile(function, backend=backend, fullgraph=True)(x, weight)
        if trains:
            eager, compiled = (torch.autograd.grad(output.sum(), x) for output in (eager, compiled))
        if type(eager) is type(weight):
            eager, compiled = eager.get_original_weight(), compiled.get_original_weight()
        self.assertEqual(eager, compiled, atol=0.5, rtol=0.02)  # noqa: PT009

    @every_backend_and_dtype
    def test_cast(self, backend, dtype):
        other = torch.bfloat16 if dtype == torch.float32 else torch.float32
        self.compare(lambda x, w: w.to(other), backend, dtype)

    @every_backend_and_dtype
    def test_flatten(self, backend, dtype):
        self.compare(lambda x, w: w.view(-1), backend, dtype)

    @every_backend_and_dtype
    def test_linear(self, backend, dtype):
        self.compare(lambda x, w: F.linear(x, w), backend, dtype)

    @every_backend_and_dtype
    def test_input_gradient(self, backend, dtype):
        self.compare(lambda x, w: F.linear(x, w), backend, dtype, trains=True)
