"""Tables, field types, row sources and splits."""
