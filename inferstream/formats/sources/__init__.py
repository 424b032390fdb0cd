"""Topics of users' own events, which know nothing of models."""
