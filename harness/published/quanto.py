"""optimum-quanto's weights."""

from typing import Any

from torchconform.subjects import Subject


def int8(model: Any) -> None:
    """optimum-quanto's int8 weight."""
    from optimum import quanto

    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)


def int4(model: Any) -> None:
    """optimum-quanto's packed int4 weight."""
    from optimum import quanto

    quanto.quantize(model, weights=quanto.qint4)
    quanto.freeze(model)


def float8(model: Any) -> None:
    """optimum-quanto's float8 weight."""
    from optimum import quanto

    quanto.quantize(model, weights=quanto.qfloat8)
    quanto.freeze(model)


SUBJECTS = {
    f"quanto-{convert.__name__}": Subject.from_model(convert, package="optimum-quanto")
    for convert in (int8, int4, float8)
}
