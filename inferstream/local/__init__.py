"""Real Kafka and real Triton on this machine, without Docker: for the demo, development, tests and benchmarks."""
