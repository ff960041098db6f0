"""From files to the batches of step n: sources, token stores, rows, order and micro-batches."""
