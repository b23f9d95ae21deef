"""The yardstick at ten times the size: the same 24 checks, for ten shapes of weight."""

from pytorch_style import Compiled as _Compiled
from speed_cases import ROWS

globals().update({f"Rows{rows}": type(f"Rows{rows}", (_Compiled,), {"rows": rows}) for rows in ROWS})
del _Compiled
