"""Reading recorded experience: Minari datasets, and files or arrays with D4RL's columns."""
