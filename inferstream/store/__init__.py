"""Content by hash, in a folder or on S3."""

from inferstream.store.content import Damaged, Entry, Missing, Store, StoreError, Unreachable, digest_of, ref_of

__all__ = ["Damaged", "Entry", "Missing", "Store", "StoreError", "Unreachable", "digest_of", "ref_of"]
