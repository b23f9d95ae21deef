"""Standalone scripts that show a failure.

A script is the case's own source: cut off where it failed (`cutting`), with each use of `cell` spelled in plain torch
(`plain_torch`, `reading`), and with the definitions that it needs (`quoting`). `script` makes several, from the
shortest to the most faithful, and the engine prints the first that really fails.
"""
