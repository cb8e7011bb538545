"""Starting the ranks, and bringing them together in a process group."""
