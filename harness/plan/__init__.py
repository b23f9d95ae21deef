"""What to run: the cases, the selection, the options and the known failures. Nothing here imports torch."""
