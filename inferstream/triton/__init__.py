"""The gRPC client of Triton: calls, signatures, shared memory and model control."""
