"""A language model as an engine would serve it: its sizes, its shards, and the suite of its steps."""
