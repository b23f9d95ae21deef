"""Trying a subject on the samples of PyTorch's OpInfo database.

`extract` writes each sample as source text, once for each build of PyTorch. So no worker imports PyTorch's test
framework, which changes global state, and a repro can quote a sample. `sweep` runs them.
"""
