"""What crosses a boundary: requests, replies, tensors, model signatures and the configuration."""
