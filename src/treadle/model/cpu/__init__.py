"""treadle's own CPU kernels, and the layers that call them."""
