"""Dividing the data among the ranks, and keeping them in step."""
