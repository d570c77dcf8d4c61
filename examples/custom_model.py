"""Train PPO on a network of your own, and load it again to act."""

import gymnasium
from torch import Tensor, nn

import rlpipe
from rlpipe.model import Categorical
from rlpipe.utils import set_pkg_seed


class Residual(nn.Module):
    """Follows `rlpipe.model.ActorCritic`: observations in, a distribution and values `[batch]` out."""

    def __init__(self, inputs: int = 4, actions: int = 2, width: int = 64) -> None:
        super().__init__()
        self.embed, self.block = nn.Linear(inputs, width), nn.Linear(width, width)
        self.actor, self.critic = nn.Linear(width, actions), nn.Linear(width, 1)

    def forward(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        features = self.embed(obs).tanh()
        features = features + self.block(features).tanh()
        return Categorical(self.actor(features)), self.critic(features).squeeze(-1)


def main() -> None:
    set_pkg_seed(0)  # before the model is built, since its first weights are random
    run = rlpipe.train("cartpole_ppo", steps=4096, model=Residual())

    policy = rlpipe.load_policy(run.path, model=Residual())
    observation, _ = gymnasium.make("CartPole-v1").reset(seed=0)
    print(f"Given {observation}, the policy in {run.path} chooses {policy.act(observation)}")


if __name__ == "__main__":
    main()
