"""Reading the answer out of a reply, and comparing it with a reference, for the built-in metrics."""
