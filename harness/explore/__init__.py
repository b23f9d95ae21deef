"""Searching for faults with generated programs."""
