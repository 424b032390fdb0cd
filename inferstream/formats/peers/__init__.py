"""The wire formats of other inference servers, whose callers we can answer unchanged."""
