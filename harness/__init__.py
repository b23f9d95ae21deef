"""Conformance tests for PyTorch tensor subclasses."""
