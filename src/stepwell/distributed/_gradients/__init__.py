"""Keeping the ranks' models alike: first weights, and the reduction of gradients."""
