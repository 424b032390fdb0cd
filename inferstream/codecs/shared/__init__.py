"""What the tasks have in common: a model's tensors, files, labels and scores."""
