"""The only home of torch's private names, with a module for each subject."""
