"""What a Triton serves and which tasks would fit it, for `inferstream models` and `inferstream init`."""
