"""The extra stages of a ternary run: the float model's own text, calibration, and a comparison with the float model."""
