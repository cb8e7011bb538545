"""Takes over a run that another trainer began: `sources` reads it, and `adoption` loads it."""
