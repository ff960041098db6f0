"""From `train` to the loop: launch, run, build, loop and hooks."""
