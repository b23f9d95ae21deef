"""Train LoRA adapters on SmolLM2 with NF4 weights: in eager mode, under Inductor, and under FSDP2.

    tox -e example

It downloads the model (270 MB), prints its figures, and fails unless all the checks in `main` hold.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import bitsandbytes.functional as bnb
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchconform.nf4 import NF4Tensor, quantize_linears

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, RANKS, BATCH = 5, 2, (2, 64)
TEXT = """A tensor subclass looks like a tensor, but keeps its values in some other way. A quantized weight,
for example, stores a few bits for each value and a scale for each block of values. The rest of the model
does not need to know: it multiplies by the weight, moves it to another device, and saves it to a file, just
as it did before. The compiler takes the subclass apart into the plain tensors that it holds, and builds one
graph from the operations on those. When a model is too large for one machine, each machine keeps a part of
every weight, and they exchange their parts just before a layer runs. If all of this works, nobody notices."""


class Lora(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def dense_model() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


def qlora_model() -> nn.Module:
    model = quantize_linears(dense_model())  # The output layer is tied to the embedding, and stays dense.
    torch.manual_seed(0)
    for block in model.model.layers:
        attention = block.self_attn
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    # Then the first block's input requires grad like every other's, and they can all share a graph.
    model.enable_input_require_grads()
    return model


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def train(model: nn.Module, tokens: Tensor) -> list[float]:
    """The loss before each step, and after the last. After the first step nothing may be compiled."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for step in range(STEPS + 1):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = loss_of(model, tokens)
        losses.append(loss.item())
        if step < STEPS:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return losses


def compile_blocks(model: nn.Module) -> CompileCounterWithBackend:
    inductor = CompileCounterWithBackend("inductor")
    for block in model.model.layers:
        block.forward = torch.compile(block.forward, backend=inductor, fullgraph=True)
    return inductor


def packed_bytes(model: nn.Module) -> int:
    weights = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
    return sum(inner.nbytes for w in weights if isinstance(w, NF4Tensor) for inner in w.packed.tensors)


def run_rank(rank: int, folder: Path, tokens: Tensor) -> None:
    """Each rank holds half of every weight, and trains on half of the batch."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    model, mesh = qlora_model(), init_device_mesh("cpu", (RANKS,))
    inductor = compile_blocks(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    held = packed_bytes(model)
    losses = torch.tensor(train(model, tokens.chunk(RANKS)[rank])) / RANKS
    dist.all_reduce(losses)
    dcp.save(model.state_dict(), checkpoint_id=folder / "checkpoint")
    if rank == 0:
        (folder / "result.json").write_text(json.dumps([losses.tolist(), inductor.frame_count, held]))
    dist.destroy_process_group()


def compare_quantizers(tokens: Tensor) -> None:
    model = dense_model()
    weights = [layer.weight for layer in model.model.layers.modules() if isinstance(layer, nn.Linear)]
    rows = {"dense, float32": (sum(weight.nbytes for weight in weights), loss_of(model, tokens))}

    stored = 0
    for weight in weights:
        codes, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        stored += codes.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes
        weight.copy_(bnb.dequantize_4bit(codes, state))
    rows["bitsandbytes NF4"] = stored, loss_of(model, tokens)

    model = quantize_linears(dense_model())
    rows["NF4Tensor"] = packed_bytes(model), loss_of(model, tokens)
    print(f"\n| {len(weights)} linear weights | MB | Loss before training |\n|---|--:|--:|")
    for name, (size, loss) in rows.items():
        print(f"| {name} | {size / 1e6:.1f} | {loss:.4f} |")


def check(claim: str, holds: bool) -> bool:
    print(f"{'ok    ' if holds else 'FAILED'} {claim}")
    return holds


def main() -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(TEXT.split()), return_tensors="pt").input_ids
    tokens = tokens[0, : BATCH[0] * BATCH[1]].view(BATCH)
    compare_quantizers(tokens)

    losses = {"eager": train(qlora_model(), tokens)}
    model = qlora_model()
    inductor = compile_blocks(model)
    losses["Inductor"] = train(model, tokens)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(run_rank, (folder, tokens), nprocs=RANKS)
        losses["FSDP2 and Inductor"], sharded_graphs, held = json.loads((folder / "result.json").read_text())
        loaded = qlora_model()
        for tensor in loaded.state_dict().values():
            tensor.zero_()
        dcp.load(loaded.state_dict(), checkpoint_id=folder / "checkpoint", no_dist=True)

    print("\n| Loss after step |", " | ".join(map(str, range(STEPS + 1))), "|\n|---|" + "--:|" * (STEPS + 1))
    for name, run in losses.items():
        print(f"| {name} |", " | ".join(f"{loss:.4f}" for loss in run), "|")
    print()
    table = torch.tensor(list(losses.values()))
    spread, share = (table - table[0]).abs().max().item(), held / packed_bytes(model)
    drift = abs(loss_of(loaded, tokens).item() - table[-1, -1].item())
    pairs = zip(model.parameters(), loaded.parameters(), strict=True)
    exact = all(torch.equal(ours, theirs) for ours, theirs in pairs if isinstance(ours, NF4Tensor))
    graphs = inductor.frame_count, sharded_graphs
    results = [
        check("the loss falls at every step", bool((table.diff() < 0).all())),
        check(f"the three runs agree, to {spread:.0e}", spread < 1e-3),
        check(f"graphs for {len(model.model.layers)} blocks, whole and sharded: {graphs}", graphs == (1, 1)),
        check(f"a rank holds {share:.1%} of the packed bytes", share < 0.51),
        check("the checkpoint of two ranks loads on one, with the same NF4 values", exact),
        check(f"and gives the same loss, to {drift:.0e}", drift < 1e-3),
    ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
