"""Repeating what a folder records, and comparing the results. docs/repeating.md describes it."""
