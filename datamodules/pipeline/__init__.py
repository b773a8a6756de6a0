"""From records to batches: checking, caching, ordering and collating."""
