from driving import python, torchconform, write
from planted.faults import FAULTS

from torchconform.reports.storage import load_results

(TWO_STEPS,) = [fault for fault in FAULTS if fault.name == "offset_lost_by_transpose"]


def explore(folder, *arguments):
    done = torchconform("explore", *arguments, cwd=folder)
    assert done.returncode in (0, 1), done.stderr
    return load_results(folder / "conformance-report")


def test_sound_subjects_raise_no_alarm(tmp_path):
    results = explore(tmp_path, "--subject=nf4", "--subject=dense", "--examples=200", "--seed=1")
    assert results.ok
    assert len(results.cells) == 6


def test_goes_past_refusals_to_a_write_that_exposes_a_clone(tmp_path):
    (fault,) = [fault for fault in FAULTS if fault.name == "clone_shares_codes"]
    fault.write(tmp_path)
    results = explore(tmp_path, f"--subject={fault.subject}", "--examples=250")
    assert "explore.clone_copy" in {cell.case for cell in results.cells if cell.outcome == "wrong"}


def test_compiled_programs_raise_no_alarm(tmp_path):
    assert explore(tmp_path, "--mode=aot_eager", "--examples=8").ok


def test_finds_and_shrinks_a_fault_of_two_steps_the_same_way_twice(tmp_path):
    TWO_STEPS.write(tmp_path)
    write(tmp_path / "known.toml", '[[known]]\ncells = "*/explore.*"\noutcome = "wrong"\nreason = "offset"')
    options = f"--subject={TWO_STEPS.subject}", "--examples=250"
    first, second = explore(tmp_path, *options), explore(tmp_path, *options, "--expect=known.toml")
    assert (first.ok, second.ok) == (False, True)
    assert [(cell.id, cell.message) for cell in first.cells] == [(cell.id, cell.message) for cell in second.cells]
    shortest = min(
        (cell for cell in first.cells if cell.failed), key=lambda cell: cell.script.count("pool.assert_step")
    )
    assert shortest.script.count("pool.assert_step") == 2
    (tmp_path / "repro.py").write_text(shortest.script)
    assert "AssertionError" in python("-B", "repro.py", cwd=tmp_path).stderr
    TWO_STEPS.write(tmp_path, planted=False)
    assert python("-B", "repro.py", cwd=tmp_path).returncode == 0
