"""Validation, testing and inference."""
