"""One run of one case, and noting what happened. Whose fault that is, `verdict` decides."""
