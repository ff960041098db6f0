"""Other tools' flags and files, as recipes."""
