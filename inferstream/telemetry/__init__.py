"""What the worker tells of itself: logs, metrics, traces, and whether a thread is stuck."""
