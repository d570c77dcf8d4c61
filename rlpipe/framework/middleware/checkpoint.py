"""Saving checkpoints of the model's weights."""

import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, overload

from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.changes import UNNAMED
from rlpipe.policy.base import Policy, policy_of
from rlpipe.run.folder import Run
from rlpipe.run.superseded import set_aside
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.run.weights import describe, load_weights, save_weights
from rlpipe.utils.pacing import Every

log = logging.getLogger(__name__)

_OUR_NAMES = "best|last|iteration_[0-9]+"

SaveDir = str | os.PathLike[str] | None


class CkptSaver(Bundled):
    """Saves checkpoints of the policy's weights in `save_dir/ckpt`.

    It writes `best` after an evaluation that equals or beats all earlier ones, `iteration_N` every `train_freq`
    updates, and `last` with each of those and at the end.
    A `save_dir` that is left out, or equals the config's `exp_name`, means the run folder.
    """

    @overload
    def __init__(self, policy: Policy[Any], save_dir: SaveDir = None, train_freq: int | None = None) -> None: ...
    @overload
    def __init__(self, cfg: Config, policy: Policy[Any], /, train_freq: int | None = None) -> None: ...
    def __init__(self, policy: Any, save_dir: Any = None, train_freq: int | None = None) -> None:
        cfg = None
        if isinstance(policy, Mapping):
            cfg, policy, save_dir = policy, save_dir, None
        super().__init__(cfg)
        self.policy = policy_of(policy)
        self._save_dir: SaveDir = save_dir
        self._train_freq = train_freq
        self._due = Every(train_freq)
        self._keep = 1
        self._best: Evaluation | None = None
        self._best_return = -math.inf

    def on_start(self, task: Task) -> None:
        settings = task.session.settings.checkpoint
        self._due.period = settings.train_freq if self._train_freq is None else self._train_freq
        self._keep = settings.keep

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        yield  # so that it sees this iteration's evaluation, wherever the evaluator is in the pipeline
        self.save_if_best(ctx.eval_output)
        if self._due(ctx.train_iter):
            self._save(f"iteration_{ctx.train_iter}", self.policy.weights(), ctx)
            self._save("last", self.policy.weights(), ctx)
            self._prune()

    def on_finish(self, ctx: OnlineRLContext) -> None:
        self._save("last", self.policy.weights(), ctx)

    def open_checkpoints(self, resumed: bool) -> None:
        """Back up the checkpoints that this run would overwrite. On resume, keep `best` if it is still valid."""
        task = current_task()
        self._due.last = getattr(task.ctx, "train_iter", 0) if resumed else 0
        if (folder := self._folder()) is None:
            return
        files = sorted(path for path in folder.glob("*.safetensors") if re.fullmatch(_OUR_NAMES, path.stem))
        best = folder / "best.safetensors"
        if not resumed:
            _remove(files, folder, "This run starts from step 0")
            return
        headers = {path: header for path in files if (header := _header(path))}
        session = task.session
        newer = [path for path, header in headers.items() if path != best and header[session.clock] > session.now]
        set_aside(newer, folder.parent, "Weights newer than the snapshot are replaced")
        if best in headers and (settings := task.session.task_settings):
            self._carry_best_over(best, *settings)
            task.session.note_saved_best(self._best_return if best.exists() else None)

    def _carry_best_over(self, path: Path, now: dict[str, Any], before: dict[str, Any]) -> None:
        """Keep `best`, even if it is newer than the snapshot. Evaluate it again if the env may have changed."""
        (weights, header), evaluator, result = load_weights(path), current_task().session.evaluator, None
        if (header["task"] != now or UNNAMED in now) and evaluator:
            result = evaluator.evaluate_again(weights, header["env_step"], header["train_iter"])
        has_its_score = result is None or math.isclose(result.mean_return, header["eval_return"], rel_tol=1e-3)
        if (header["task"] or before) == now and has_its_score:
            self._best_return = header["eval_return"]
        else:
            _remove([path], path.parent, "The env or its evaluation has changed")
            self.save_if_best(result)

    def save_if_best(self, result: Evaluation | None) -> None:
        if result and result is not self._best and result.mean_return >= self._best_return:
            self._best, self._best_return = result, result.mean_return
            settings = current_task().session.task_settings
            self._save("best", result.weights, result, eval_return=result.mean_return, task=settings and settings[0])

    def _folder(self) -> Path | None:
        session = current_task().session
        if not session.writes_files:
            return None
        exp_name = Path(session.settings.exp_name)
        save_dir = exp_name if self._save_dir is None else Path(self._save_dir)
        return (session.run if session.run and save_dir == exp_name else Run(save_dir)).checkpoint_dir

    def _save(self, name: str, weights: dict[str, Any], counters: Any, **more: Any) -> None:
        if folder := self._folder():
            header = describe(self.policy, current_task().session.env)
            header |= {"env_step": counters.env_step, "train_iter": counters.train_iter, **more}
            save_weights(folder / f"{name}.safetensors", weights, header)

    def _prune(self) -> None:
        if folder := self._folder():
            numbered = {path: path.stem.removeprefix("iteration_") for path in folder.glob("iteration_*.safetensors")}
            ours = sorted((int(n), path) for path, n in numbered.items() if n.isdigit() and int(n) <= self._due.last)
            for _, path in ours[: -self._keep]:
                path.unlink()


def _header(path: Path) -> dict[str, Any] | None:
    try:
        return load_weights(path)[1]
    except DamagedFile as error:
        log.warning("%s; it will be replaced", error)
        return None


def _remove(files: list[Path], folder: Path, why: str) -> None:
    set_aside(files, folder.parent, why)
    for each in files:
        each.unlink()
