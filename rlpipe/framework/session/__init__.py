"""What a task does around its middleware: the run folder, metrics, snapshots, signals and the display."""
