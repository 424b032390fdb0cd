"""The configuration: its tables, how it is loaded, and the secrets and users' code that it names."""

from inferstream.config.loading import load_config

__all__ = ["load_config"]
