"""The tokenize command and the tokens/ folder."""
