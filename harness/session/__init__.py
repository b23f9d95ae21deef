"""Running a plan from pytest or the command line, and writing the report. Nothing here imports torch."""
