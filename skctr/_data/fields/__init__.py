"""The field types. Each infers, reads and describes one type of column."""
