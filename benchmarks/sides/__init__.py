"""The contestants of the races. Each side is one trainer or sampler, in a process of its own.

Sides are scripts that run as soon as they are loaded. A race starts them by path, often under a peer's own Python,
which has neither treadle nor this package. They therefore import their shared modules by their bare names.
"""
