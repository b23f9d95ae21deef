"""Starting worker processes, and asking them for the trials that a verdict needs. Nothing here imports torch."""
