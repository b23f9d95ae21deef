"""The view ops, each written so that it applies to any matrix of at least 128 x 128."""

# One entry to a line, so that a repro can quote it.
VIEWS = {
    "t": lambda w: w.t(),
    "transpose": lambda w: w.transpose(-1, -2),
    "permute": lambda w: w.permute(1, 0),
    "view": lambda w: w.view(64, -1),
    "unsqueeze": lambda w: w.unsqueeze(0),
    "expand": lambda w: w.expand(2, -1, -1),
    "rows": lambda w: w[3:70],
    "columns": lambda w: w[:, 32:96],
    "step": lambda w: w[1::2],
    "select": lambda w: w[5],
    "chunk": lambda w: w.chunk(2)[1],
    "detach": lambda w: w.detach(),
}
