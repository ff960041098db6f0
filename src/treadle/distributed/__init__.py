"""Processes: starting them, joining them, agreeing among them and stopping them."""
