"""Tools around training: env checks, sweeps, evaluation, video, dataset recording, export and reports."""
