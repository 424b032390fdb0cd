"""Users' files as requests, and results as pictures."""
