"""Suites: models, defences and attacks from one file."""
