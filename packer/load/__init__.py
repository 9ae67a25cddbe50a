"""The shards as a torch dataset."""
