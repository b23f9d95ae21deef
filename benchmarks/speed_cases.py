"""The checks of `pytorch_style_large.py` as cases."""

import torch.nn.functional as F

from torchconform import Cell, each
from torchconform.checks import other_dtype

ROWS = {rows: rows for rows in range(128, 1281, 128)}


@each(ROWS)
def test_cast(cell: Cell, rows: int) -> None:
    other = other_dtype(cell)
    cell.assert_matches_dense(lambda w: w.to(other), cell.subclass(rows, 128))


@each(ROWS)
def test_flatten(cell: Cell, rows: int) -> None:
    cell.assert_matches_dense(lambda w: w.view(-1), cell.subclass(rows, 128), exact=True)


@each(ROWS)
def test_linear(cell: Cell, rows: int) -> None:
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), cell.dense(8, 128), cell.subclass(rows, 128))


@each(ROWS)
def test_input_gradient(cell: Cell, rows: int) -> None:
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(rows, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)
