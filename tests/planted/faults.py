"""Single faults to plant in the sound subclasses beside this file, and in the guide's example. Each replaces one piece of text."""

from pathlib import Path
from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    base: str
    # A cell that catches it, as "case mode dtype". The defaults are eager and float32.
    caught_by: str
    old: str
    new: str
    # Words that the cause or the message must hold.
    says: str = ""
    # A second piece of text, and what replaces it.
    also: tuple[str, str] = ("", "")

    @property
    def subject(self):
        return f"planted_{self.name}:make"

    @property
    def cell(self):
        case, mode, dtype = [*(given := self.caught_by.split()), *["", "eager", "float32"][len(given) :]]
        return f"{self.subject}/{case}/{dtype}/cpu/{mode}"

    @property
    def sound_source(self):
        folder = Path(__file__).parents[2] / "examples" if self.base == "float24" else Path(__file__).parent
        return (folder / f"{self.base}.py").read_text()

    def write(self, folder, planted=True):
        source = self.sound_source
        for old, new in [(self.old, self.new), self.also]:
            assert not old or source.count(old) == 1, f"{self.name} must match exactly one place"
            source = source.replace(old, new) if planted else source
        (folder / f"planted_{self.name}.py").write_text(source)


def rowwise(name, *details):
    return Fault(name, "rowwise", *details)


def affine(name, *details):
    return Fault(name, "affine", *details)


def float24(name, *details):
    return Fault(name, "float24", *details)


def packed(name, *details):
    return Fault(name, "packed", *details)


CLONE = "Rowwise(w.codes.clone(), w.scale.clone(), w.dtype)"
MOVE = "func(w.codes, **kwargs), func(w.scale, **kwargs)"
APPLY = "    return Linear.apply(input, weight, bias)"
DENSE_FORWARD = "F.linear(x, weight.dequantize().to(x.dtype), bias)"
SAVE = "ctx.save_for_backward(weight)"
VIEW = "Affine(codes, w.step, w.zero, w.dtype, whole)"
READ = "((self.codes - self.zero.view(1)) * self.step).to(self.dtype).view(self.shape)"
FALLBACK = "    return func(*dense(args), **dense(kwargs))"
ON_DENSE = "    result = op(*dense_args, **dense_kwargs)\n"
LAYOUT = "layout = self.shape, self.stride(), self.storage_offset(), self.dtype"
NO_TORCH_FUNCTION = "    __torch_function__ = torch._C._disabled_torch_function_impl\n"
ROUNDS_IN_LINEAR = """
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and args:
            args = args[0].bfloat16().to(args[0].dtype), *args[1:]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
"""
DECLARES_A_TOLERANCE = (
    "def rebuild(",
    "make = __import__('torchconform').Subject(make, tolerance=0.01)\n\n\ndef rebuild(",
)

# fmt: off
FAULTS = [
    rowwise("keyword_bias", "linear.keyword_bias", "linear(*args, **(kwargs or {}))", "linear(*args)", "F.linear ignores its argument bias"),
    rowwise("bias_dropped_when_batched", "linear.input-batched", APPLY, "    return Linear.apply(input, weight, bias if input.dim() < 3 else None)", "F.linear ignores its argument bias"),
    rowwise("one_percent", "linear.plain eager bfloat16", DENSE_FORWARD, f"({DENSE_FORWARD} * 1.01)", "error is 0.01; 0.008"),
    rowwise("computes_in_bfloat16", "linear.plain", DENSE_FORWARD, "F.linear(x, weight.dequantize().bfloat16().to(x.dtype), bias)", "1e-05 is allowed"),
    rowwise("result_in_float32", "linear.plain eager float16", DENSE_FORWARD, f"{DENSE_FORWARD}.float()", "dtype"),
    rowwise("changes_its_input", "linear.plain", APPLY, "    out = Linear.apply(input, weight, bias)\n    input.data.mul_(2)\n    return out", "input"),
    rowwise("vector_gains_a_dimension", "linear.input-vector", APPLY, "    return Linear.apply(torch.atleast_2d(input), weight, bias)", "shape"),
    rowwise("no_bias_gradient", "backward.bias_grad", "grad_input, None, grad_bias", "grad_input, None, None", "the gradient is None"),
    rowwise("bias_gradient_is_a_mean", "backward.batched", ".sum(0) if", ".mean(0) if", "the gradient: 256 of 256"),
    rowwise("gradient_without_scale", "backward.input_grad", "(codes * weight.scale).to", "(codes * weight.scale.mean()).to", "the gradient: 1024 of 1024"),
    rowwise("cut_from_autograd", "backward.input_grad", APPLY, "    return Linear.apply(input.detach(), weight, bias)", "F.linear cuts its result off from autograd"),
    rowwise("saves_dense", "backward.saved_bytes", SAVE, "ctx.save_for_backward(weight.dequantize())", "131,072 bytes are kept"),
    rowwise("hides_a_dense_copy", "backward.saved_bytes", SAVE, f"{SAVE}\n        ctx.dense = weight.dequantize()", "131,072 bytes are kept"),
    rowwise("once_differentiable", "backward.second_order", "    def backward(", "    @torch.no_grad()\n    def backward(", "does not require grad"),
    rowwise("ignores_autocast", "context.autocast", "        lower = torch.get_autocast_dtype(input.device.type)", "        with torch.autocast('cpu', enabled=False):\n            return Linear.apply(input, weight, bias)", "dtype"),
    rowwise("accepts_any_dtype", "rejects.call-input_dtype", "elif input.dtype != weight.dtype:", "elif False:", "should have raised"),
    rowwise("clone_shares_codes", "alias.copy-clone", CLONE, "Rowwise(w.codes, w.scale.clone(), w.dtype)", "the copy, after a write to its source"),
    rowwise("clone_shares_scale", "alias.write_to_clone", CLONE, "Rowwise(w.codes.clone(), w.scale, w.dtype)", "after a write to its clone"),
    rowwise("clone_forgets_dtype", "alias.copy-clone eager bfloat16", CLONE, "Rowwise(w.codes.clone(), w.scale.clone(), torch.float32)", "has dtype torch.float32"),
    rowwise("clone_rounds_scale", "alias.copy-clone", CLONE, "Rowwise(w.codes.clone(), w.scale.half().float(), w.dtype)", "aten.clone gives wrong values"),
    rowwise("detach_copies", "alias.view-detach", "w.codes.detach(), w.scale.detach()", "w.codes.clone(), w.scale.clone()", "the view, after a write"),
    rowwise("scale_left_behind", "to.device", MOVE, "func(w.codes, **kwargs), func(w.scale)", "scale"),
    rowwise("empty_like_shares", "empty_like.own_memory", MOVE, "w.codes.to(kwargs.get('device')), func(w.scale, **kwargs)", "after a write to its empty_like"),
    rowwise("empty_like_ignores_pinning", "empty_like.pinned", MOVE, "func(w.codes, **kwargs), func(w.scale, **{**kwargs, 'pin_memory': False})", "scale"),
    rowwise("to_ignores_dtype", "to.dtype", "        return Rowwise(codes, scale, dtype)\n    if func is aten._pin", "        return Rowwise(codes, scale, w.dtype)\n    if func is aten._pin", "has dtype torch.float32"),
    rowwise("scale_not_pinned", "pin_memory.inner_tensors", "w.scale.pin_memory()", "w.scale.clone()", "scale"),
    rowwise("never_pinned", "pin_memory.is_pinned", "return w.codes.is_pinned()", "return False", "is_pinned() is False"),
    rowwise("slice_keeps_first_scales", "view.op-rows", "func(w.codes, *args), func(w.scale, *args)", "(c := func(w.codes, *args)), w.scale[: len(c)]", "aten.slice gives the wrong view"),
    rowwise("slice_ignores_step", "view.op-step", "func(w.codes, *args), func(w.scale, *args)", "func(w.codes, *args[:3]), func(w.scale, *args[:3])", "has shape [255, 128]"),
    rowwise("copy_forgets_scale", "write.copy_from_subclass", "    target.scale.copy_(scale, non_blocking)\n", "", "aten.copy_ stores wrong values"),
    rowwise("copy_rebinds", "alias.view-rows", "    target.scale.copy_(scale, non_blocking)\n", "    target.scale = scale.clone()\n", "the view, after a write"),
    rowwise("zeros_are_not_zero", "factory.zeros-new_zeros", "func(w.codes, args[0], **kwargs), func(w.scale, [args[0][0], 1], **kwargs)", "func(w.codes, args[0], **kwargs) + 1, func(w.scale, [args[0][0], 1], **kwargs) + 1", "aten.new_zeros gives wrong values"),
    rowwise("zero_row_becomes_nan", "build.constant_rows-zero", "contiguous(), scale\n", "contiguous(), scale.masked_fill(scale < 1e-12, torch.nan)\n", "error is nan"),
    rowwise("tiny_values_lost", "build.scaled-tiny", "clamp(min=1e-12)", "clamp(min=0.5)", "the value read back"),
    rowwise("ignores_negative_outliers", "build.outlier-negative", "values.abs().amax(", "values.amax(", "-40 reads back as"),
    rowwise("scale_too_small", "build.resembles", "contiguous(), scale\n", "contiguous(), scale * 0.95\n", "0.950 times as large"),
    rowwise("scales_its_source", "build.leaves_its_source", "(values / scale).round()", "values.div_(scale).round()", "the source: "),
    rowwise("scale_requires_grad", "build.inner_tensors_need_no_grad", "contiguous(), scale\n", "contiguous(), scale.requires_grad_()\n", "require grad: scale"),
    rowwise("unflatten_forgets_dtype", "flatten.round_trip-built eager bfloat16", 'inner["scale"], meta.dtype', 'inner["scale"], torch.float32', "rebuilt tensor has dtype"),
    rowwise("unhashable_metadata", "flatten.metadata_hashes", "@dataclass(frozen=True)", "@dataclass", "unhashable Meta"),
    rowwise("metadata_never_equal", "flatten.metadata_compares", "@dataclass(frozen=True)", "@dataclass(frozen=True, eq=False)", "two equivalent weights"),
    rowwise("not_a_safe_global", "serialize.weights_only", "torch.serialization.add_safe_globals([rebuild])", "", "Weights only load failed"),
    rowwise("breaks_after_pytorchs_break", "dispatch.across_a_graph_break dynamo", APPLY, f"    if weight.scale.min() < 0:\n        raise ValueError\n{APPLY}", "graph break"),
    rowwise("graph_break", "linear.plain dynamo", APPLY, f"    if weight.scale.min() < 0:\n        raise ValueError\n{APPLY}", "graph break"),
    rowwise("specializes_on_batch", "recompile.batch_size dynamo", APPLY, f"    for _ in range(input.shape[0]):\n        pass\n{APPLY}", "recompile"),
    rowwise("wrong_when_compiled", "linear.bias aot_eager", APPLY, "    return Linear.apply(input, weight, None if torch.compiler.is_compiling() else bias)", "wrong under AOTAutograd"),
    rowwise("refuses_to_compile", "linear.plain aot_eager", APPLY, f"    if torch.compiler.is_compiling():\n        raise NotImplementedError('not under compile')\n{APPLY}", "Observed exception"),
    rowwise("gathers_the_wrong_scales", "fsdp2.per_block", "(self.codes, self.scale), None", "(self.codes, self.scale.flip(0)), None", "output"),
    rowwise("gather_ignores_dtype", "fsdp2.mixed_precision", "(Rowwise(codes, scale, dtype), gathered)", "(Rowwise(codes, scale, self.dtype), gathered)", "the dtypes differ"),
    rowwise("offloaded_weight_must_be_ours", "offload.save_on_cpu", "        if isinstance(weight, Rowwise):\n", "        if True:\n", "no attribute 'codes'"),
    affine("recompile_per_weight", "recompile.second_weight dynamo", "Affine(*quantize(source), source.dtype)", "Affine(*quantize(source), source.dtype, 1 + source.abs().max().item())", "recompile"),
    affine("t_returns_itself", "view.square-t", "        if func.is_view:\n", "        if func is aten.t.default:\n            func = aten.alias.default\n        if func.is_view:\n", "aten.t gives the wrong view"),
    affine("views_copy", "alias.view-t", VIEW, "Affine(codes, w.step.clone(), w.zero, w.dtype, whole)", "the view, after a write"),
    affine("views_lose_the_zero", "view.flatten", VIEW, "Affine(codes, w.step, w.zero if codes.dim() == 2 else w.zero + 1, w.dtype, whole)", "aten.view gives the wrong view"),
    affine("partial_write_disturbs", "write.through-rows", "    if not target.whole:\n", "    if False:\n", "not written"),
    affine("in_place_is_lost", "write.in_place-neg", "        raise NotImplementedError(str(func))\n", "        pass\n", "aten.neg_ leaves its target unchanged"),
    affine("add_ignores_alpha", "write.in_place-add", "*dense(args[1:]), **kwargs))", "*dense(args[1:])))", "the target: the relative error"),
    affine("fallback_drops_keywords", "ops.read-add", FALLBACK, "    return func(*dense(args), **{k: v for k, v in kwargs.items() if k != 'alpha'})", "aten.add ignores its argument alpha"),
    affine("neg_flips_only_the_codes", "ops.read-neg", FALLBACK, f"    if func is aten.neg.default:\n        return Affine(255 - w.codes, w.step, w.zero, w.dtype)\n{FALLBACK}", "aten.neg gives wrong values"),
    affine("cat_keeps_the_first_range", "ops.two_instances", FALLBACK, f"    if func is aten.cat.default and all(isinstance(t, Affine) for t in w):\n        return Affine(func([t.codes for t in w], *args[1:]), w[0].step + 0, w[0].zero + 0, w[0].dtype)\n{FALLBACK}", "16384 of 32768 values"),
    affine("ones_like_is_empty", "factory.filled-ones_like", "        if func is aten.is_pinned.default:\n", "        if func is aten.ones_like.default:\n            return Affine(func(w.codes), func(w.step), func(w.zero), w.dtype)\n        if func is aten.is_pinned.default:\n", "aten.ones_like gives wrong values"),
    affine("copy_reshapes", "rejects.copy_from_another_shape", "inner.copy_(part,", "inner.copy_(part.reshape(inner.shape),", "should have raised"),
    affine("zeros_divide_by_zero", "build.zeros", ".clamp(min=1e-12)", "", "zeros read back as values up to nan"),
    affine("codes_wrap_around", "build.resembles", "torch.uint8", "torch.int8", "0.5 is allowed"),
    affine("view_copies_when_it_cannot", "rejects.call-view_of_t", "func(w.codes, *args[1:], **kwargs))", "func(w.codes.contiguous() if func is aten.view.default else w.codes, *args[1:], **kwargs))", "should have raised"),
    affine("unflatten_drops_the_zero", "unroll.output aot_eager", 'inner["zero"], *meta', 'torch.full_like(inner["zero"], 128), *meta', "wrong under AOTAutograd"),
    affine("state_loses_the_zero", "module.load_state_dict", "source.codes, source.step, source.zero", "source.codes, source.step, source.zero * 0 + 100", "the loaded weight"),
    affine("assumes_other_subclasses_are_ours", "dispatch.unknown_subclass_as_source", "    if isinstance(source, Affine):", "    if type(source) is not torch.Tensor:", "'Stranger' object has no attribute"),
    affine("fails_in_inference_mode", "context.inference_mode", "        if func._can_decompose() and", "        assert not torch.is_inference_mode_enabled(), 'not in inference mode'\n        if func._can_decompose() and", "not in inference mode"),
    affine("reads_values_when_traced", "flatten.fake", READ, READ.replace("self.step", "self.step.item()"), "DataDependentOutputException"),
    affine("truncates", "build.resembles", "(values / step + zero).round()", "(values / step).trunc().add(zero)", "times as large"),
    affine("scaling_shares_the_codes", "alias.result-scale", FALLBACK, f"    if func is aten.mul.Tensor and args[1:] == (2,):\n        return Affine(w.codes, w.step * 2, w.zero + 0, w.dtype)\n{FALLBACK}", "after a write to the result"),
    affine("fills_the_codes", "write.update-fill", "        if func is aten.copy_.default:\n", "        if func is aten.fill_.Scalar:\n            return func(w.codes, args[1])\n        if func is aten.copy_.default:\n", "aten.fill_ stores wrong values"),
    rowwise("keeps_its_sources_graph", "build.inner_tensors_need_no_grad", "dense.detach().float()", "dense.float()", "scale"),
    rowwise("squeezes_one_token", "linear.input-one_token", APPLY, f"{APPLY}.squeeze(-2)", "shape"),
    rowwise("views_its_gradient", "backward.strided_gradient", "grad.reshape(-1", "grad.view(-1", "view size is not compatible"),
    rowwise("wrong_on_two_threads", "threads.product-linear inductor", APPLY, f"{APPLY} * torch.get_num_threads()", "the result: 9216 of 9216"),
    # The traps that docs/writing-a-subclass.md names, each left open in its example.
    float24("views_are_copies", "alias.view-t", "Float24(high, low, first.dtype), *on_inner", "Float24(high.clone(), low, first.dtype), *on_inner", "the view, after a write"),
    float24("views_ignore_inference_mode", "context.op_in_inference_mode-t", "if other_mode else", "if False else", "inference tensor"),
    float24("writes_to_a_temporary", "write.in_place-mul", "if argument.is_write or is_collective", "if is_collective", "the target: the relative error"),
    float24("collectives_are_lost", "ddp.collective-all_reduce", "if argument.is_write or is_collective", "if argument.is_write", "after the collective"),
    float24("data_keeps_the_old_values", "offload.data", "        self.high, self.low = other.high, other.low\n", "", "leaves the old values"),
    float24("inherits_share_memory", "transfer.share_memory", "def share_memory_(", "def unused(", "SIGSEGV"),
    float24("deepcopy_takes_the_base", "serialize.view-rows", "deepcopy(vars(self), memo)", "deepcopy(vars(self._base if self._is_view() else self), memo)", "has shape"),
    float24("copy_stays_packed_with_a_gradient", "activation.leaves_the_graph-clone aot_eager", "(needs_gradient or will_grow)", "will_grow", "guessed its metadata incorrectly"),
    float24("shape_in_the_metadata", "recompile.weight_shapes dynamo", '"low"], self.dtype', '"low"], (self.dtype, tuple(map(int, self.shape)))', "recompile", ('inner["low"], dtype)', 'inner["low"], dtype[0])')),
    float24("cache_key_lacks_the_strides", "caches.lookalike-transposed inductor", LAYOUT, "layout = self.shape, self.dtype", "stride"),
    float24("cache_key_has_an_id", "caches.is_hit inductor", LAYOUT, f"{LAYOUT}, id(self)", "misses the warm compile cache"),
    float24("new_empty_is_plain", "checkpoint.asynchronous", "aten.new_empty, ", "", "the loaded weight"),
    float24("records_one_inner_tensor", "transfer.record_stream", "return on_inner(**kwargs)[0]", "return op(first.high, *args[1:], **kwargs)", "these inner tensors: low"),
    float24("always_blocks", "transfer.non_blocking-copy", "inner.copy_(part, non_blocking)", "inner.copy_(part)", "an inner transfer waits"),
    float24("dtensor_skips_the_rounding", "tensor_parallel.forward-columns", NO_TORCH_FUNCTION, ROUNDS_IN_LINEAR, "the output inside a DTensor", DECLARES_A_TOLERANCE),
    float24("matmul_skips_the_rounding", "linear.spellings_agree-matmul", NO_TORCH_FUNCTION, ROUNDS_IN_LINEAR, "from F.linear with the weight alone", DECLARES_A_TOLERANCE),
    float24("fsdp_skips_the_rounding", "fsdp2.forward", NO_TORCH_FUNCTION, ROUNDS_IN_LINEAR, "the sharded layer's output", DECLARES_A_TOLERANCE),
    float24("int8_inputs_only_in_linear", "linear.spellings_agree-addmm eager bfloat16", NO_TORCH_FUNCTION, ROUNDS_IN_LINEAR.replace("args[0].bfloat16().to(args[0].dtype)", "(args[0] / (step := args[0].abs().max() / 127)).round() * step"), "from F.linear with the weight alone", DECLARES_A_TOLERANCE),
    float24("ddp_loses_the_gradient", "ddp.adapters", ON_DENSE, f"{ON_DENSE}    if torch._C._current_graph_task_id() >= 0:\n        result = result * 0\n", "the input's gradient"),
    # Faults that only a whole use shows.
    float24("scatter_is_lost", "tensor_parallel.scattered-rows", "if argument.is_write or is_collective", "if argument.is_write", "put together from its parts"),
    float24("ddp_keeps_its_own_weight", "ddp.construction", "            return store(*args, **kwargs)", "            return first if args[1]._base is not None else store(*args, **kwargs)", "after DDP has broadcast it"),
    float24("foreach_is_lost", "training.foreach", "for t in tree_leaves(written)", "for t in written", "the weight after the step"),
    float24("addcdiv_ignores_its_value", "training.step-adamw", ON_DENSE, "    result = op(*dense_args, **({} if op is aten.addcdiv_.default else dense_kwargs))\n", "the weight after the step"),
    float24("no_bias_in_inference_mode", "inference.module-inference_mode", "        result = op.decompose(*args,", "        result = op.decompose(*args[: 2 if op is aten.linear.default else None],", "the output"),
    float24("merge_is_lost", "adapters.merge", "        return super().data", "        return self.dequantize()", "the merged weight", ("        other = other if isinstance(other, Float24) else make(other)\n", "        if not isinstance(other, Float24):\n            return\n")),
    float24("saves_half", "checkpoint.restored-meta", "return rebuild, (vars(self),", "return rebuild, ({**vars(self), 'low': self.low * 0},", "the restored weight"),
    float24("fixes_the_batch_size", "export.dynamic_batch-non_strict", NO_TORCH_FUNCTION, ROUNDS_IN_LINEAR.replace("args[0].bfloat16().to(args[0].dtype)", "args[0].view(int(args[0].shape[0]), -1)"), "batch"),
    float24("uses_the_default_dtype", "compose.under_other_defaults", "view(torch.float32).to(self.dtype)", "view(torch.float32).to(torch.get_default_dtype())", "same dtype"),
    float24("always_the_first_expert", "experts.read-one", "        if op.is_view or", "        if op is aten.select.int and first.dim() == 3:\n            args = (*args[:2], 0)\n        if op.is_view or", "aten.select gives the wrong view"),
    float24("zero_rows_become_nan", "linear.zero_rows", ON_DENSE, f"{ON_DENSE}    if op is aten.addmm.default:\n        result = result * (size := args[1].norm(dim=1, keepdim=True)) / size\n", "aten.addmm gives wrong values"),
    float24("alpha_is_ignored", "opinfo.op-sub", ON_DENSE, "    result = op(*dense_args, **{k: v for k, v in dense_kwargs.items() if k != 'alpha'})\n", "aten.sub ignores its argument alpha"),
    float24("out_is_lost", "opinfo.op-sin", "if argument.is_write or is_collective", "if argument.is_write and argument.name != 'out'", "aten.sin.out leaves its target unchanged"),
    float24("in_place_view_is_lost", "opinfo.op-unsqueeze", 'raise NotImplementedError(f"Float24 does not support {op}")', "return first", "aten.unsqueeze_ leaves its target unchanged"),
    float24("diagonal_is_a_copy", "opinfo.op-diagonal", "if op.is_view or", "if op.is_view and op is not aten.diagonal.default or", "gives a copy where a view is due"),
    float24("backward_is_doubled", "opinfo.op-sin", ON_DENSE, f"{ON_DENSE}    if torch._C._current_graph_task_id() >= 0:\n        result = result * 2\n", "aten.cos gives wrong values"),
    packed("layer_drops_its_bias", "layer.input-batched", "x.dtype), self.bias)", "x.dtype), self.bias if x.dim() < 3 else None)", "the result"),
    packed("layer_casts_its_scales", "layer.to_dtype", "scale.view(torch.int32))", "scale)", "RuntimeError"),
    packed("chunk_drops_the_state", "packed.sharded", "if func is torch.chunk:", "if False:", "has the type Tensor, not Codes"),
    packed("pickle_drops_the_type", "packed.saved-pickle", "def __reduce_ex__(", "def unused(", "has the type Tensor, not Codes"),
    packed("move_drops_the_state", "packed.moved", "Codes(result, args[0].bits)", "Codes(result, None)", "lost these attributes: bits"),
    packed("scales_are_no_buffer", "ddp.construction", 'self.register_buffer("scale", scale.view(torch.int32))', "self.scale = scale.view(torch.int32)", "after DDP has broadcast it"),
    # Mutants that once survived.
    affine("never_blocks", "transfer.blocking-copy", "non_blocking=False", "non_blocking=True", "does not wait"),
    affine("top_code_wraps", "build.clipped-odd", "clamp(0, 255)", "clamp(0, 256)", "the value read back"),
    affine("functional_copy_is_lost", "write.functional-copy", "store(w.clone(), args[1])", "w.clone()", "the result"),
    rowwise("views_any_shifted_rows", "view.recut-shifted", "columns or offset % columns", "columns", "values differ"),
    float24("cache_key_raises", "caches.is_hit inductor", "SOURCE + repr(", "SOURCE ** repr(", "TypeError"),
    float24("decomposes_without_keywords", "context.op_in_inference_mode-keyword", "op.decompose(*args, **(kwargs or {}))", "op.decompose(*args)", "alpha"),
    # Only a sequence of steps shows these.
    affine("stale_dense_cache", "write.between_two_calls", "        x, weight = dense(w), args[1]\n", "        x, weight = dense(w), args[1]\n        if type(weight.codes) is torch.Tensor:\n            return x @ weight.step.__dict__.setdefault(str((weight.stride(), weight.shape, weight.storage_offset())), weight.dequantize())\n", "the next result"),
    affine("clone_of_a_part_is_flipped", "alias.copy-clone_of_rows", "for inner in (w.codes, w.step, w.zero)), dtype", "for inner in (w.codes if w.whole else w.codes.flip(0), w.step, w.zero)), dtype", "aten.clone gives wrong values"),
    affine("offset_lost_by_transpose", "view.chain-t_of_slice", "        if func.is_view:\n", "        if func is aten.t.default and w.storage_offset():\n            return Affine(w.codes.as_strided(w.shape, w.stride(), 0).t(), w.step, w.zero, w.dtype, False)\n        if func.is_view:\n", "aten.t gives the wrong view"),
    affine("copy_reads_a_view_unstrided", "write.copy_from_a_view", "source.codes, source.step, source.zero", "source.codes.as_strided(source.shape, target.stride()) if source.whole else source.codes, source.step, source.zero", "aten.copy_ stores wrong values"),
]

# These end the process, so only the tests of isolation use them.
SEGFAULT = rowwise("segfault", "linear.bias", APPLY, f"    if bias is not None:\n        __import__('ctypes').string_at(0)\n{APPLY}")
HANG = rowwise("hang", "linear.bias", APPLY, f"    if bias is not None:\n        __import__('time').sleep(1000)\n{APPLY}")
KILLS_A_RANK = rowwise("kills_a_rank", "fsdp2.per_block", "        if size[0] % mesh.size():", "        if mesh.get_rank():\n            __import__('os').abort()\n        if size[0] % mesh.size():")
STALLS_A_RANK = rowwise("stalls_a_rank", "fsdp2.per_block", "        if size[0] % mesh.size():", "        if mesh.get_rank():\n            __import__('time').sleep(1000)\n        if size[0] % mesh.size():")
# fmt: on
