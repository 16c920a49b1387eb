"""Classifiers that abstain: Multi-Shield, and Neural Rejection as its baseline."""
