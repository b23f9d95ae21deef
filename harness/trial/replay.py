"""Giving a control the subject's own values, so that their wrong results can be compared."""

import io
import zlib
from dataclasses import replace

import torch

from torchconform.trial.run import Attempt
from torchconform.verdict.records import Trial


def record_values(attempt: Attempt) -> Trial:
    trial = attempt.run()
    for source, _, values in attempt.built:
        if not source.is_meta:
            torch.save(values, file := io.BytesIO())
            trial.values[_checksum(source)] = file.getvalue()
    return trial


def replay_values(attempt: Attempt, recorded: Trial) -> Trial:
    control = attempt.subject

    def build(source: torch.Tensor) -> torch.Tensor:
        has_values = not (source.is_meta or torch.compiler.is_compiling())
        saved = recorded.values.get(_checksum(source)) if has_values else None
        return control.build(torch.load(io.BytesIO(saved)) if saved else source)

    return replace(attempt, subject=replace(control, build=build)).run()


def _checksum(source: torch.Tensor) -> int:
    return zlib.crc32(source.detach().cpu().double().contiguous().numpy().tobytes())
