"""Row sources: a table in memory, or an Arrow dataset read in chunks."""
