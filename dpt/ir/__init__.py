"""The intermediate representation: op declarations, and programs of single-assignment values."""
