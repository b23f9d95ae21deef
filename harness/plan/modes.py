"""What each mode can do, and so which cases have cells in it. `trial/modes.py` runs them."""

from dataclasses import dataclass

from torchconform.plan.catalog import Case


@dataclass(frozen=True)
class Mode:
    # The distribution that it needs.
    package: str = ""
    # It builds Inductor's kernels.
    builds_kernels: bool = False
    # It has a backward pass.
    gradients: bool = True
    # It compiles a function when that is called, guards on its inputs, and may break the graph. Otherwise it makes
    # one whole program for each call, so there is nothing to count.
    just_in_time: bool = True
    # It can run in a process group.
    ranks: bool = True

    def suits(self, case: Case) -> bool:
        settings = case.settings
        about_dynamo = case.needs_dynamo or settings.may_break or settings.counts_only
        return (
            (self.gradients or not case.passes_gradients)
            and (self.just_in_time or not about_dynamo)
            and (self.ranks or settings.ranks == 1)
        )


# The modes that are not a backend of torch.compile.
OTHER_MODES = {
    "export": Mode(gradients=False, just_in_time=False, ranks=False),
    "aoti": Mode(builds_kernels=True, gradients=False, just_in_time=False, ranks=False),
    "thunder": Mode(package="lightning-thunder"),
}


def abilities(mode: str) -> Mode:
    return OTHER_MODES.get(mode) or Mode(builds_kernels=mode == "inductor")


def runs_in(case: Case, mode: str) -> bool:
    return mode in (case.settings.modes or [mode]) and abilities(mode).suits(case)
