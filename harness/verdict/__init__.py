"""From trials to outcomes. These are pure functions: they start no process and import no torch."""
