"""The only home of torch's private names, with a module for each subject.

Siblings import any of its modules. Each has a test in `tests/compat/` that names what it needs of
torch, so a new release of torch is checked by running that folder.
"""
