"""Conversations to text, with the role and loss of every stretch."""
