"""Finding the build, commit or compiler stage that changed a cell.

Every candidate runs in a process of its own, so the commanding process never imports torch.
"""
