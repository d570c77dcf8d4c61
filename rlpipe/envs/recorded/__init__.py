"""A dataset in the place of an env: its spaces, and its rows as transitions for a network."""
