"""Optimisers: four of our own over the flat parameter vector, and an adapter for any of `torch.optim`."""
