"""A small GPT on real text, trained with Muon by a script or by a job file."""
