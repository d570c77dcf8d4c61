"""Accounting for every transition that a collector sends."""

from collections import Counter, defaultdict
from typing import Any


class Ledger:
    """Counts the transitions that each node has sent, and that the learner has received and consumed."""

    def __init__(self) -> None:
        self.nodes: defaultdict[int | None, Counter[str]] = defaultdict(Counter)

    def summary(self) -> dict[str, Any]:
        nodes = {
            str(node_id): {
                **{name: counts[name] for name in ("sent", "received", "consumed")},
                "queued": counts["received"] - counts["consumed"],
                "joins": counts["joins"],
            }
            for node_id, counts in sorted(self.nodes.items())
        }
        names = "sent", "received", "consumed", "queued"
        return {**{f"transitions_{name}": sum(node[name] for node in nodes.values()) for name in names}, "nodes": nodes}

    def state_dict(self) -> dict[int | None, Any]:
        return dict(self.nodes)

    def load_state_dict(self, state: dict[int | None, Any]) -> None:
        self.nodes.update({node_id: Counter(counts) for node_id, counts in state.items()})
