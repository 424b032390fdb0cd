"""From a model's outputs to what it found in a picture: boxes, poses, masks and lines of text."""
