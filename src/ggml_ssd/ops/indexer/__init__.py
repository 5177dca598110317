"""The page indexer, which chooses pages of keys for block-sparse attention."""
