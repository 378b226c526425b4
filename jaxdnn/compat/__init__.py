"""Other libraries' names for the graph API."""
