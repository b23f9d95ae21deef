"""The things that a subclass can be used for, and what a run says of each."""

from dataclasses import dataclass
from typing import Literal

USES = {
    "inference": "run in a module, under no_grad and inference mode, at any batch size",
    "adapters": "stay frozen while gradients pass through it, as in QLoRA",
    "training": "be trained itself, by SGD and AdamW, with clipping and accumulation",
    "checkpoint": "be saved, loaded, copied, and filled after meta initialisation",
    "offload": "go to another device and back: module.to, .data =, pinning, saved-tensor hooks",
    "export": "pass torch.export, strict or not, and AOTInductor",
    "ddp": "do what it does alone, under DistributedDataParallel",
    "fsdp2": "do what it does alone, under fully_shard",
    "tensor_parallel": "do what it does alone, inside a DTensor that is split by columns or by rows",
}
Status = Literal["works", "blocked", "broken", "not_run"]
# The `check` of a cell that is an `error` only because it blocks a use that was promised.
BROKEN_PROMISE = "broken promise"


@dataclass
class UseResult:
    subject: str
    use: str
    mode: str
    status: Status
    # Why it does not work.
    because: str = ""
    # The id of the cell that shows that.
    cell: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.subject, self.use, self.mode
