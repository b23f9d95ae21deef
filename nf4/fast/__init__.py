"""Fast paths. They change no value, so a first reading can leave them out."""
