"""Texts as tokens, and prompts for the models that generate."""
