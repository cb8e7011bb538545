"""The GPU check: `python -m tests.gpu`, in a clone, with the Python that you already have."""
