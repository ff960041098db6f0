"""Pictures as the data and the model both need them: decoded to plain pixels, and prepared by a processor."""
