"""Kafka in and out: the worker, its ledger, and delivery."""
