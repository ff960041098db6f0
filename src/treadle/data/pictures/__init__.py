"""The pictures of a row: where each stands in the chat, opening it, and the record that a token store keeps."""
