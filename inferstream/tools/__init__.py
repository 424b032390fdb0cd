"""What the commands do beside running a worker: one folder for each."""
