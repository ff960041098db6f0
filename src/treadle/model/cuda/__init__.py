"""What makes a GPU fast without a kernel of our own: compiled regions and FlexAttention."""
