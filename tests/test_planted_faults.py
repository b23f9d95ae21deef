"""Each fault is caught by the cell named for it, and that cell does not fail without the fault."""

import pytest
from driving import judging, python, write
from planted.faults import FAULTS

from torchconform.plan.catalog import BUILT_IN_FOLDER, case_files, topic_of

BY_NAME = {fault.name: fault for fault in FAULTS}


# Other cells of some faults, for the tests that name them.
OTHER_CASES = {
    "codes_wrap_around": ["write.copy_from_dense", "threads.copy"],
    "fixes_the_batch_size": ["linear.input-rank_4", "linear.input-vector"],
    "uses_the_default_dtype": ["context.autocast"],
    "reads_values_when_traced": ["module.meta_initialisation"],
}


def other_cells(name):
    return [f"{BY_NAME[name].subject}/{case}/float32/cpu/eager" for case in OTHER_CASES[name]]


def sound_cell(fault):
    return fault.cell.replace(fault.subject, f"{fault.base}:make")


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for fault in FAULTS:
        fault.write(folder)
        (folder / f"{fault.base}.py").write_text(fault.sound_source)
    cells = [cell for fault in FAULTS for cell in (fault.cell, sound_cell(fault))]
    with judging(folder, cell=cells + [cell for name in OTHER_CASES for cell in other_cells(name)]) as judged:
        yield judged


@pytest.mark.parametrize("fault", FAULTS, ids=BY_NAME)
def test_is_caught(judge, fault):
    assert judge(sound_cell(fault)).outcome in ("pass", "unsupported")
    result = judge(fault.cell)
    assert result.outcome in ("wrong", "error", "crash"), result.message
    assert fault.says
    assert fault.says in f"{result.title} {result.cause} {result.message}"


def test_every_topic_catches_a_fault():
    topics = {topic_of(file) for file in case_files([BUILT_IN_FOLDER])}
    assert {fault.caught_by.partition(".")[0] for fault in FAULTS} == topics


@pytest.mark.parametrize(
    ("name", "outcome", "stage"),
    [
        ("graph_break", "wrong", "dynamo"),
        ("wrong_when_compiled", "wrong", "aot_eager"),
        ("unflatten_drops_the_zero", "wrong", "aot_eager"),
        ("refuses_to_compile", "error", "dynamo"),
    ],
)
def test_names_the_first_stage(judge, name, outcome, stage):
    result = judge(BY_NAME[name].cell)
    assert (result.outcome, result.stage) == (outcome, stage)


@pytest.mark.parametrize("name", ["codes_wrap_around", "fixes_the_batch_size"])
def test_one_fault_has_one_cause(judge, name):
    first, second = map(judge, other_cells(name))
    assert first.failed
    assert first.cause == second.cause


def test_a_weight_on_the_meta_device_need_not_be_readable(judge):
    assert judge(*other_cells("reads_values_when_traced")).outcome == "pass"


def test_no_tolerance_is_offered_for_a_wrong_gradient_alone(judge):
    assert "tolerance" not in judge(BY_NAME["gradient_without_scale"].cell).message


def test_records_a_break_with_its_line(judge):
    result = judge(BY_NAME["graph_break"].cell)
    assert all("dependent" in event.reason and not event.in_control for event in result.graph_breaks)
    assert "planted_graph_break.py:" in result.graph_breaks[-1].location
    assert result.plain.graph_breaks == 0


def test_records_recompiles_beside_the_plain_count(judge):
    result = judge(BY_NAME["specializes_on_batch"].cell)
    assert (result.graphs, result.plain.graphs) == (3, 2)
    assert "size" in result.recompiles[-1].reason
    assert "recompile.py:" in result.recompiles[-1].location


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("keyword_bias", "not close"),
        ("changes_its_input", "not close"),
        ("gradient_without_scale", "not close"),
        ("scale_not_pinned", "not pinned: scale"),
        ("slice_keeps_first_scales", "not equal"),
        ("graph_break", "dependent"),
        ("specializes_on_batch", "3 graphs"),
        ("unflatten_drops_the_zero", "not close"),
        ("breaks_after_pytorchs_break", "Dynamo breaks the graph"),
        ("collectives_are_lost", "relative error"),
        ("copy_stays_packed_with_a_gradient", "tangent"),
        ("alpha_is_ignored", "not close"),
        ("view_copies_when_it_cannot", "should have raised"),
        ("diagonal_is_a_copy", "not close"),
        ("backward_is_doubled", "not close"),
        ("cache_key_has_an_id", "misses the warm compile cache"),
    ],
)
def test_repro_fails_with_the_fault_and_passes_without(judge, tmp_path, name, says):
    fault = BY_NAME[name]
    script = judge.script(judge(fault.cell))
    assert "import torchconform" not in script
    assert "from torchconform" not in script
    (tmp_path / "repro.py").write_text(script)
    fault.write(tmp_path)
    broken = python("-B", "repro.py", cwd=tmp_path)
    assert broken.returncode == 1
    assert says in broken.stderr
    fault.write(tmp_path, planted=False)
    sound = python("-B", "repro.py", cwd=tmp_path)
    assert sound.returncode == 0, sound.stderr


def test_a_repro_calls_the_function_of_the_case_that_raised(judge):
    assert judge.script(judge(*other_cells("uses_the_default_dtype"))).splitlines()[-1].startswith("forward(")


def test_a_repro_of_one_call_is_short(judge):
    lines = judge.script(judge(BY_NAME["keyword_bias"].cell)).splitlines()
    assert len(lines) <= 12
    assert "expected = F.linear(x, weight.dequantize(), bias=bias)" in lines


@pytest.mark.parametrize(
    ("read", "says"),
    [("self", "reading the value back gave a Tagged"), ("self.as_subclass(torch.Tensor)[1:]", "shape [16383], not")],
)
def test_the_repro_of_a_value_that_reads_back_wrongly_fails(tmp_path, read, says):
    source = f"""
        import torch

        class Tagged(torch.Tensor):
            def dequantize(self):
                return self.as_subclass(torch.Tensor) if self.dim() == 2 else {read}

        def make(dense):
            return dense.detach().clone().as_subclass(Tagged)
    """
    write(tmp_path / "tagged.py", source)
    with judging(tmp_path, cell=[cell := "tagged:make/view.flatten/float32/cpu/eager"]) as judged:
        result = judged(cell)
        assert says in result.message
        write(tmp_path / "repro.py", judged.script(result))
    assert "AssertionError" in python("-B", "repro.py", cwd=tmp_path).stderr
    write(tmp_path / "tagged.py", source.replace("self.dim() == 2", "True"))
    assert python("-B", "repro.py", cwd=tmp_path).returncode == 0
