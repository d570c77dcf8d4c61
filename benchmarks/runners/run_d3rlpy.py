"""Time d3rlpy on the work of an rlpipe config. Its default networks are those of the workloads."""

import d3rlpy
import numpy as np
from d3rlpy import algos
from stopwatch import Stopwatch

CONFIGS = {
    "bc": lambda **common: algos.BCConfig(policy_type="stochastic", **common),
    # It values 3 times 2 proposed actions for each row, and we 2 times 3. Neither learns the penalty's weight.
    "cql": lambda **common: algos.CQLConfig(n_action_samples=2, alpha_learning_rate=0, **common),
    "iql": algos.IQLConfig,
    "td3bc": algos.TD3PlusBCConfig,
}

if __name__ == "__main__":
    watch = Stopwatch()
    policy = watch.config["policy"]
    data, size = np.load(policy["dataset"]), policy["learn"]["batch_size"]
    columns = "observations", "actions", "rewards", "terminals", "timeouts"
    dataset = d3rlpy.dataset.MDPDataset(*(data[name] for name in columns))
    algorithm = CONFIGS[policy["type"]](batch_size=size).create()
    algorithm.build_with_dataset(dataset)
    updates = 0
    while not watch.lap(updates):  # what `fit` does, without its logging
        algorithm.update(dataset.sample_transition_batch(size))
        updates += 1
    watch.report()
