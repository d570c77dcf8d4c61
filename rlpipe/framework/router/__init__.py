"""This process's place in a job."""


class Router:
    """A lone process is node 0 of a job with no other nodes."""

    is_active = False
    node_id = 0
    incarnation = 0
    labels: frozenset[str] = frozenset()
