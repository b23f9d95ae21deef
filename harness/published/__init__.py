"""The built-in subjects, a file to a library. Each imports its package only when it is built.

The first line of a builder's docstring is what `torchconform list subjects` says of it. Repro scripts quote the rest.
"""

from torchconform.published import bitsandbytes, pytorch, quanto, torchao
from torchconform.subjects import Subject

BUILT_IN: dict[str, Subject] = pytorch.SUBJECTS | torchao.SUBJECTS | quanto.SUBJECTS | bitsandbytes.SUBJECTS


def description(subject: Subject) -> str:
    needs = "" if "cpu" in subject.devices else " It needs CUDA, and has never been run."
    return str((subject.convert or subject.build).__doc__).partition("\n")[0] + needs
