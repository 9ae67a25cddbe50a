"""Text to token ids, and stretches of text to stretches of tokens."""
