"""From datasets to shards, from shards to memmaps with statistics, and from those to batches."""
