"""Trained models in forms that other tools open."""
