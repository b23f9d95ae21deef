"""Files that version 0.1.0 wrote for torchao-nf4, with only the folders in their tracebacks shortened."""

import json
import shutil
from pathlib import Path

from driving import torchconform

from torchconform.reports.storage import load_results, save_results

RELEASED = Path(__file__).with_name("released")


def test_its_results_open_whole(tmp_path):
    save_results(load_results(RELEASED / "run"), tmp_path)
    before, after = (json.loads((folder / "results.json").read_text()) for folder in (RELEASED / "run", tmp_path))
    for old, new in zip(before.pop("cells"), after.pop("cells"), strict=True):
        assert new.items() >= old.items()
    assert after.items() >= before.items()


def test_its_known_failures_still_cover_their_cells(tmp_path):
    known = shutil.copy(RELEASED / "known.toml", tmp_path)
    before = {cell.id: cell.outcome for cell in load_results(RELEASED / "run").cells if cell.mode == "eager"}
    done = torchconform("run", *(f"--cell={cell}" for cell in before), f"--expect={known}", "--accept", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert Path(known).read_text() == (RELEASED / "known.toml").read_text()
    cells = load_results(tmp_path / "conformance-report").cells
    assert {cell.id: cell.outcome for cell in cells} == before
    assert sum(cell.expected for cell in cells) == 5
