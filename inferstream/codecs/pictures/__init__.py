"""From an image file to a model's input, for every task that takes pictures."""
