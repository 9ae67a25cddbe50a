"""Files to records, and records to conversations."""
