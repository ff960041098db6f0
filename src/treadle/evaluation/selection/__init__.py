"""`treadle select`, which turns scored samples into training data."""
