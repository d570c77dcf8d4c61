"""What the learner's side of the exchange and the others' have in common."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn

from rlpipe.framework.router.link import Link
from rlpipe.framework.router.members import WATCH
from rlpipe.framework.runtime import EVENTS, Task
from rlpipe.utils.pacing import Reminder

log = logging.getLogger(__name__)

COUNTERS = ("env_step", "env_episode", "train_iter")


class Side(ABC):
    def __init__(self, task: Task, models: list[nn.Module]) -> None:
        self.task, self.router, self.models = task, task.router, models

    @abstractmethod
    def handle(self, link: Link, kind: str, message: dict[str, Any]) -> None:
        """Handle a message, or a link's start or end."""

    @property
    def ending(self) -> bool:
        return self.task.finish or self.task.stop_requested

    @property
    def pipeline_evaluates(self) -> bool:
        """Whether the pipeline has an evaluator that is turned on, whichever node runs it."""
        return any(due < math.inf for _, due in self.task.setup.next_evaluations())

    def send(self, link: Link, kind: str, **content: Any) -> None:
        self.router.send(link, WATCH, {"kind": kind, **content})

    def greet(self, link: Link, **more: Any) -> None:
        self.send(link, "hello", roles=[role for role in self.task.role if self.task.has_role(role)], **more)

    def serve(self) -> None:
        """Handle all that has arrived."""
        while message := self.router.receive(WATCH):
            news = {"kind": message.value} if isinstance(message.value, str) else message.value
            self.handle(message.link, news["kind"], news)

    def wait_until(self, done: Callable[[], object], what: Callable[[], str]) -> None:
        reminder = Reminder(first=2)
        self.serve()
        while not done():
            self.router.wait((WATCH, EVENTS), 0.25)
            self.task.dispatch_events()
            self.serve()
            if reminder.due():
                log.info("Waiting for %s, for %.0f s now", what(), reminder.waited)
