"""Adapters that only other people's training loops use."""
