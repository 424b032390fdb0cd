"""inferstream beside its rivals and floors, on a real broker and a real Triton. Run: python -m benchmarks --help"""
