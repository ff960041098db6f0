"""How a vision-language model sees: its tower and projector, their cached outputs, and the places of image tokens."""
