"""Turn-based games. Each player is a stream, and a step is one player's move."""
