"""The conformance cases, one file per topic."""
