"""Each kind of subject that the guide shows, and the mistakes that a `Subject` can hold."""

import pytest
import torch
from driving import block, judging, torchconform, write

from torchconform import Subject
from torchconform.published import BUILT_IN

# A parameter of packed bytes that comes without a layer, and loses its type when it is cut.
BARE = """
import torch
from packed import Codes
from torchconform import Subject
from torchconform.nf4 import quantize_linears, to_nf4

class Bare(Codes):
    def dequantize(self):
        return self.data.view(-1, self.columns) * self.step

def make(dense):
    if dense.dtype == torch.float16:
        return dense
    step = dense.detach().abs().max() / 127
    codes = Bare((dense.detach() / step).round().char().view(-1, 1), 8)
    codes.step, codes.columns = step, dense.shape[1]
    return codes

halves = Subject.from_model(quantize_linears, dtypes=[torch.bfloat16])
declines = lambda dense: dense if dense.dtype == torch.float32 else to_nf4(dense)
"""
MORE_CASES = """

def test_shared(cell):
    layer = nn.Linear(128, 128)
    cell.assert_matches_dense(cell.convert(nn.Sequential(layer, nn.GELU(), layer)), cell.dense(8, 128), depth=2)

def test_untouched(cell):
    cell.assert_matches_dense(cell.convert(nn.MultiheadAttention(128, 4)), *[cell.dense(8, 128)] * 3)
"""
EXPECTED = {
    "kinds:config/linear.plain/eager": "pass",
    "kinds:config/linear.keyword_bias/eager": "wrong",
    "kinds:config/my_model.compiles/aot_eager": "pass",
    "nf4/my_model.compiles/inductor": "pass",
    "kinds:layers/inference.module-no_grad/eager": "pass",
    "kinds:layers/my_model.compiles/eager": "pass",
    "kinds:layers/linear.plain/eager": "not_run",
    "kinds:sharded/linear.bias/aot_eager": "pass",
    "kinds:sharded/backward.weight_grad/eager": "pass",
    "kinds:sharded/view.uneven-rows/eager": "pass",
    "kinds:sharded/write.through-half/eager": "wrong",
    "kinds:sharded/export.program-strict/eager": "not_run",
    "kinds:sharded/ddp.construction/eager": "not_run",
    "kinds:state/write.copy_from_dense/eager": "pass",
    "kinds:tagged/view.op-rows/dynamo": "pass",
    "bare:make/inference.module-no_grad/eager": "pass",
    "bare:make/packed.sharded/eager": "wrong",
    "bare:make/my_model.shared/eager": "pass",
    "bare:halves/my_model.compiles/eager": "unsupported",
    "bare:declines/linear.plain/eager": "unsupported",
    "kinds:layers/my_model.untouched/eager": "unsupported",
    "bitsandbytes-nf4/adapters.lora/eager": "pass",
    "bitsandbytes-nf4/packed.sharded/eager": "pass",
    "sparse-2-4/linear.plain/eager": "not_run",
}


def cell_id(name):
    return "/float32/cpu/".join(name.rsplit("/", 1))


@pytest.fixture(scope="module")
def judge(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("kinds")
    write(folder / "kinds.py", block("# kinds.py"))
    write(folder / "packed.py", (request.path.parent / "planted" / "packed.py").read_text())
    write(folder / "bare.py", BARE)
    own = write(folder / "my_model.py", block("# my_model.py") + MORE_CASES)
    with judging(folder, own_cases=[own], cell=list(map(cell_id, EXPECTED))) as judged:
        yield judged


@pytest.mark.parametrize("name", EXPECTED)
def test_gets_the_right_verdict(judge, name):
    result = judge(cell_id(name))
    assert result.outcome == EXPECTED[name], result.message
    assert result.message or result.outcome == "pass"


def test_the_package_is_found_without_being_told(judge):
    assert judge.engine.offer().subjects["kinds:config"].package == "torchao"
    assert "torchao" in judge.engine.setup.environment


def test_a_subclass_that_is_no_weight_is_green_without_linear(tmp_path):
    write(tmp_path / "kinds.py", block("# kinds.py"))
    cases = ["--case=linear.plain", "--case=write.copy_from_dense", "--mode=eager", "--dtype=float32"]
    done = torchconform("run", "--subject=kinds:state", *cases, cwd=tmp_path)
    assert (done.returncode, "unsupported" in done.stdout) == (0, True), done.stdout


def test_at_least_twenty_published_subjects_run_on_a_cpu():
    assert sum("cpu" in subject.devices for name, subject in BUILT_IN.items() if name not in ("nf4", "dense")) >= 20


@pytest.mark.parametrize(
    "field",
    [
        {"dtypes": torch.bfloat16},
        {"dtypes": ["bfloat16"]},
        {"shapes": [(128, 128)]},
        {"read": "dequantize"},
        {"tolerance": "0.1"},
        {"devices": "cuda"},
        {"ranks": 0},
        {"is_layer": True},
    ],
)
def test_a_mistake_is_named(field):
    with pytest.raises(ValueError, match=f"Subject's {next(iter(field))} "):
        Subject(abs, **field)
