"""The bugs of PyTorch's that docs/findings.md lists, with torch alone. It prints those that the installed torch has."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor


def two(*shape):
    values = torch.rand(shape)
    return TwoTensor(values, values.clone())


def without_a_break(function, *arguments, backend="aot_eager", **options):
    with torch._dynamo.error_on_graph_break(True):
        torch.compile(function, backend=backend, **options)(*arguments)


def loop_remainder():
    spread, scales = lambda scales: scales[torch.arange(600) // 256] * 2, torch.rand(3)
    assert_close(torch.compile(spread)(scales), spread(scales))


def copy_is_its_input():
    x = torch.rand(3)
    assert torch.compile(lambda x: torch.ops.aten._to_copy(x, device=x.device))(x).data_ptr() != x.data_ptr()


def offset_applied_twice():
    part = two(8, 2)[2:]
    assert_close(torch.compile(lambda w: w[1:3], backend="aot_eager")(part).a, part[1:3].a)


def running_mean_updated_twice():
    x, mean = two(4, 3), torch.zeros(3)
    F.batch_norm(x, mean, torch.ones(3), training=True)
    assert_close(mean, x.a.mean(0) / 10)


def symbolic_gradient():
    torch.compile(torch.sgn, backend="aot_eager", dynamic=True)(two(4, 5).requires_grad_()).sum().backward()


def invalid_node():
    compiled = torch.compile(torch.linalg.householder_product, backend="aot_eager")
    compiled(two(5, 5), torch.rand(5))
    compiled(two(8, 8).requires_grad_(), torch.rand(8).requires_grad_()).sum().backward()


def strides_of_conv_transpose():
    torch.compile(lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1))(two(1, 1, 4, 3), torch.rand(1, 2, 3, 4))


def scale_of_mx():
    torch.compile(lambda scale: scale.view(torch.uint8) + 1)(torch.ones(4).to(torch.float8_e8m0fnu))


def scale_of_mx_ahead_of_time():
    class Scale(torch.nn.Module):
        def forward(self, scale):
            return scale.view(torch.uint8) + 1

    torch._inductor.aoti_compile_and_package(torch.export.export(Scale(), (torch.ones(4).to(torch.float8_e8m0fnu),)))


def cast_scale_of_int8():
    x, codes = torch.rand(8, 128).bfloat16(), torch.ones(256, 128, dtype=torch.int8)
    torch.compile(lambda x, codes, scale: x @ codes.t().bfloat16() * scale.bfloat16())(x, codes, torch.rand(256))


def break_in_narrow():
    without_a_break(lambda x, start: x.narrow(0, start, 2), torch.rand(4), torch.tensor(1))


def break_in_index_put():
    x, values = torch.rand(4, 4, requires_grad=True), torch.rand(4, requires_grad=True)
    without_a_break(lambda x, mask, values: x.index_put((mask,), values), x, torch.rand(4) < 0.5, values)


def break_in_put():
    x, value = torch.rand(4, requires_grad=True), torch.rand((), requires_grad=True)
    without_a_break(lambda x, index, value: x.put(index, value, True), x, torch.tensor(0), value, backend="inductor")


def break_in_fractional_max_pool3d():
    x = torch.rand(1, 1, 5, 5, 5, requires_grad=True)
    without_a_break(lambda x: F.fractional_max_pool3d(x, 2, output_size=2), x, dynamic=True)


BUGS = [
    loop_remainder,
    copy_is_its_input,
    offset_applied_twice,
    running_mean_updated_twice,
    symbolic_gradient,
    invalid_node,
    strides_of_conv_transpose,
    scale_of_mx,
    scale_of_mx_ahead_of_time,
    cast_scale_of_int8,
    break_in_narrow,
    break_in_index_put,
    break_in_put,
    break_in_fractional_max_pool3d,
]

if __name__ == "__main__":
    for bug in BUGS:
        torch.compiler.reset()
        try:
            bug()
        except Exception as error:
            print(f"{bug.__name__}: {type(error).__name__}: {' '.join(str(error).split())[:100]}")
