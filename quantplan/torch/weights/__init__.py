"""A packed weight as one object: its format, its planes, its shards and its product."""
