"""The launcher's side of its workers: their connections and their output."""
