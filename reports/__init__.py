"""The results format and the pages made from it. Nothing here imports torch."""
