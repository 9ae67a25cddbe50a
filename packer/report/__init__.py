"""The stats and report commands."""
