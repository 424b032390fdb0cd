"""The least that a store by hash must do. Run: python hash_and_copy.py FOLDER FILE..."""

import hashlib
import sys
from pathlib import Path

store, *files = map(Path, sys.argv[1:])
store.mkdir()
for file in files:
    content = file.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    (store / digest).write_bytes(content)
    print(f"sha256:{digest}")
