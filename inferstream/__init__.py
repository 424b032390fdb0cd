"""Run models on Triton behind Kafka."""
