"""Where DI-engine's scripts import networks from."""
