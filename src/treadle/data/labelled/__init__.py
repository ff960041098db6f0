"""The data of a classifier: texts or chats with labels, and the set of labels that they make."""
