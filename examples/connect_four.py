"""Play Connect Four in the terminal, against a run: python connect_four.py RUN [second]

Train one with: rlpipe train --algo ppo --env pettingzoo:pettingzoo.classic.connect_four_v3 --steps 1000000
"""

import sys

from pettingzoo.classic import connect_four_v3

import rlpipe


def show(obs):
    for row in obs["observation"]:
        print(" ".join("X" if mine else "O" if theirs else "." for mine, theirs in row))
    print("1 2 3 4 5 6 7")


def ask(obs):
    legal = [str(column + 1) for column, is_open in enumerate(obs["action_mask"]) if is_open]
    while (answer := input("You are X. Which column? ").strip()) not in legal:
        print("Choose one of", ", ".join(legal))
    return int(answer) - 1


def play(run, goes_second):
    policy, env = rlpipe.load_policy(run), connect_four_v3.env()
    env.reset()
    person = env.agents[goes_second]
    for player in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        if player == person:
            show(obs)
        if terminated or truncated:
            if player == person:
                print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
            env.step(None)
        else:
            env.step(ask(obs) if player == person else policy.act(obs))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    play(sys.argv[1], sys.argv[2:] == ["second"])
