"""The reference NF4Tensor beside torchao's, bitsandbytes' and a dense tensor, on one CPU thread.

    python benchmarks/nf4_speed.py           # 4096 x 4096 in bfloat16: a few minutes
    python benchmarks/nf4_speed.py --full    # every shape, dtype and row count: much longer

Times are the best of several runs, in milliseconds of CPU time. Ratios are the other's time over ours,
so more is better. "backward" is a forward and a backward pass, with a gradient for the input.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torchao.quantization.quantize_.workflows import to_nf4 as torchao_nf4

from torchconform.nf4 import to_nf4

Job = Callable[[], object]
PEERS = ("torchao", "bitsandbytes", "dense")


def milliseconds(job: Job) -> float:
    job()
    times: list[float] = []
    while sum(times) < 0.3 and len(times) < 50:
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times) * 1e3


def peak_bytes(job: Job) -> int:
    """The most tensor memory that `job` holds at once, its result included."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        job()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def both_passes(forward: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> object:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(forward(x), x, gradient)


def bnb_linear(source: Tensor, training: bool) -> torch.nn.Module:
    """In eval mode it repacks its weight for a hand-written kernel, which has no backward."""
    layer = bnb.nn.Linear4bit(*source.shape[::-1], False, source.dtype, quant_type="nf4", device="meta")
    layer.weight = bnb.nn.Params4bit(source.clone(), False, quant_type="nf4", module=layer)
    return layer.to("cpu").train(training)


def comparisons(source: Tensor, row_counts: list[int]) -> Iterator[tuple[str, str, dict[str, Job]]]:
    """Each operation and mode, with everyone's way to do it. bitsandbytes always runs its own kernels."""
    weights = {"ours": to_nf4(source), "torchao": torchao_nf4(source), "dense": source}
    bnb_quantize = partial(bnb.functional.quantize_4bit, source, compress_statistics=True, quant_type="nf4")
    bnb_dequantize = partial(bnb.functional.dequantize_4bit, *bnb_quantize())
    bnb_inference, bnb_training = bnb_linear(source, False), bnb_linear(source, True)

    for mode, prepare in (("eager", lambda function: function), ("compiled", compiled)):
        jobs = {"ours": partial(prepare(to_nf4), source), "bitsandbytes": bnb_quantize}
        yield "quantize", mode, jobs | {"torchao": partial(prepare(torchao_nf4), source)}
        jobs = {
            "ours": partial(prepare(lambda weight: weight.dequantize()), weights["ours"]),
            "torchao": partial(prepare(lambda weight: weight.get_original_weight()), weights["torchao"]),
        }
        yield "dequantize", mode, jobs | {"bitsandbytes": bnb_dequantize, "dense": source.clone}
        for rows in row_counts:
            torch.compiler.reset()
            x, gradient = (torch.randn(rows, size, dtype=source.dtype) for size in source.shape[::-1])
            layers = {name: partial(prepare(linear), weight=weight) for name, weight in weights.items()}
            jobs = {name: partial(f, x) for name, f in (layers | {"bitsandbytes": bnb_inference}).items()}
            yield f"forward, {rows} rows", mode, jobs
            layers["bitsandbytes"] = bnb_training
            jobs = {name: partial(both_passes, layer, x, gradient) for name, layer in layers.items()}
            yield f"backward, {rows} rows", mode, jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--full", action="store_true", help="run the whole grid")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("OUT", "IN"))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], action="append")
    parser.add_argument("--rows", type=int, action="append")
    options = parser.parse_args()
    full = options.full
    shapes = options.shape or ([(256, 256), (1024, 1024), (4096, 4096), (4096, 11008)] if full else [(4096, 4096)])
    dtypes = options.dtype or (["bfloat16", "float32"] if full else ["bfloat16"])
    row_counts = options.rows or ([1, 16, 128, 2048] if full else [1, 128])
    torch.set_num_threads(1)
    torch.manual_seed(0)

    memory = []
    print("| Weight | Operation | Mode | Ours, ms |", " | ".join(PEERS), "|\n|---|---|---|--:|--:|--:|--:|")
    for shape, dtype in itertools.product(shapes, dtypes):
        source = torch.randn(*shape, dtype=getattr(torch, dtype))
        label = f"{shape[0]} x {shape[1]} {dtype}"
        for operation, mode, jobs in comparisons(source, row_counts):
            times = {name: milliseconds(job) for name, job in jobs.items()}
            ratios = [f"{times[peer] / times['ours']:.2f}x" if peer in times else "" for peer in PEERS]
            print(
                f"| {label} | {operation} | {mode} | {times['ours']:.2f} |",
                " | ".join(ratios),
                "|",
                flush=True,
            )
        x, weight = source[:1].clone(), to_nf4(source)
        peaks = [peak_bytes(partial(to_nf4, source)), peak_bytes(partial(linear, x, weight))]
        memory.append(f"| {label} | " + " | ".join(f"{peak / source.nbytes:.2f}" for peak in peaks) + " |")
    print("\nPeak extra memory in eager mode, as a multiple of the dense weight's size:\n")
    print("| Weight | Quantize | Forward, 1 row |\n|---|--:|--:|", *memory, sep="\n")


if __name__ == "__main__":
    main()
