"""Standalone scripts that show a failure."""
