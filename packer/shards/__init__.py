"""The balance command and the shards/ folder."""
