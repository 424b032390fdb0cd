"""A bounded range of the log, run again through the worker's own pipeline."""
