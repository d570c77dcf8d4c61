"""What is done with finished runs: loading a policy, evaluation, video, export and reports."""
