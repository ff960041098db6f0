"""Figures by row, such as pass@k and majority vote, and paired comparisons of models on them."""
