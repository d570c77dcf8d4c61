"""Multi-agent envs. A manager steps a whole team as one env, and each of its agents is a stream."""
