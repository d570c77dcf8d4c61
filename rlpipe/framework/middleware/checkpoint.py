"""Saving checkpoints of the model's weights."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, overload

from rlpipe.config.schema import Config
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.checkpoints import Checkpoint, Checkpoints
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy, policy_of
from rlpipe.policy.constraints import excess_over
from rlpipe.utils.errors import UsageError
from rlpipe.utils.pacing import Every

_PERIODIC = re.compile("iteration_([0-9]+)")
_OF_GAMES = re.compile("-?eval_info/(wins|draws|losses|lead|rating)(/.+)?")
_NOTHING = False, -math.inf, False, -math.inf, -math.inf

Rank = tuple[bool, float, bool, float, float]
SaveDir = str | os.PathLike[str] | None


class CkptSaver(Bundled):
    """Saves checkpoints of the policy's weights in `save_dir/ckpt`.

    It writes `best` after an evaluation that equals or beats all earlier ones. Trained weights come first, then those
    that least exceed any `policy.constraints`, then those that reach `env.stop_value`, and then `checkpoint.best_by`
    decides.
    It writes `iteration_N` every `train_freq` updates, and `last` with those, with snapshots and at the end.
    A `save_dir` that is left out, or equals the config's `exp_name`, means the run folder.
    """

    @overload
    def __init__(self, policy: Policy[Any], save_dir: SaveDir = None, train_freq: int | None = None) -> None: ...
    @overload
    def __init__(self, cfg: Config, policy: Policy[Any], /, train_freq: int | None = None) -> None: ...
    def __init__(self, policy: Any, save_dir: Any = None, train_freq: int | None = None) -> None:
        cfg: Any = None
        if isinstance(policy, Mapping):
            cfg, policy, save_dir = policy, save_dir, None
        self.policy = policy_of(policy)
        self.uses = Uses(cfg=cfg, policy=self.policy)
        self._save_dir: SaveDir = save_dir
        self._train_freq = train_freq
        self._due = Every(train_freq)
        self._keep = 1
        self._best_by: str | None = None
        self._goal: float | None = None
        self._is_rated = False
        self._limits: Mapping[str, float] = self.policy.settings.get("constraints") or {}
        self._best = _NOTHING

    def on_start(self, task: Task) -> None:
        settings = task.setup.cfg.checkpoint
        self._due.period = settings.train_freq if self._train_freq is None else self._train_freq
        self._keep, self._best_by = settings.keep, settings.best_by
        env = task.setup.description
        self._goal, self._is_rated = task.setup.cfg.env.stop_value, task.setup.cfg.games.competitive is True
        keys = [*task.setup.cfg.env.info_keys, "is_success", *(env.episode_keys if env else ())]
        if not (self._is_rated and _OF_GAMES.fullmatch(self._best_by or "")):
            self._score(Evaluation([0], [0], 0, 0, {}, dict.fromkeys(keys, 0.0)).metrics)  # to refuse a wrong name now

    def on_open(self, ctx: OnlineRLContext, resumed: bool) -> None:
        """Back up the checkpoints that this run would overwrite. On resume, keep `best` if it is still valid."""
        self._best = _NOTHING
        files, clock = self._files(), current_task().setup.clock
        ours = [name for name in files.names() if name in ("best", "last") or _PERIODIC.fullmatch(name)]
        if not resumed:
            files.back_up(ours, "This run starts from step 0")
            files.remove(ours)
            return
        self._due.last = ctx.train_iter
        saved = {name: checkpoint for name in ours if (checkpoint := files.load(name))}
        best = saved.pop("best", None)
        newer = [name for name, checkpoint in saved.items() if clock.now(checkpoint) > clock.now(ctx)]
        files.back_up(newer, "Weights newer than the snapshot are replaced")
        if best:
            self._carry_over(best)

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        yield  # so that it follows this iteration's updates, wherever it is in the pipeline
        if self._due(ctx.train_iter):
            files = self._files()
            files.save(f"iteration_{ctx.train_iter}", ctx)
            files.copy(f"iteration_{ctx.train_iter}", "last")
            numbered = sorted((int(match[1]), match[0]) for match in map(_PERIODIC.fullmatch, files.names()) if match)
            earlier = [name for number, name in numbered if number <= ctx.train_iter]
            files.remove(earlier[: -self._keep])

    def on_evaluation(self, result: Evaluation) -> None:
        rank = self._rank(result.train_iter, result.metrics, result.info)
        if rank >= self._best:
            is_own_model = type(self.policy.model) is not getattr(type(self.policy), "Model", None)
            if is_own_model and rank[1:] < self._best[1:]:  # it may have been pretrained
                self._files().back_up(["best"], "Trained weights replace starting weights that scored more")
            self._files().save("best", result)
            self._note_best(rank, result.mean_return, result.info)

    def on_snapshot(self, ctx: OnlineRLContext) -> None:
        with suppress(OSError):  # a full disk fails the snapshot too, which is logged and lets the run go on
            self._files().save("last", ctx)

    def on_finish(self, ctx: OnlineRLContext) -> None:
        self._files().save("last", ctx)

    def _carry_over(self, best: Checkpoint) -> None:
        """Keep `best`, even if it is newer than the snapshot. Evaluate it again, since the env may have changed."""
        assert best.eval_return is not None
        result = current_task().score_weights(best)
        if result and self._is_rated and "rating" in best.eval_info:  # which no opponent of evaluations affects
            result.info["rating"] = best.eval_info["rating"]
        if best.same_task and (result is None or math.isclose(result.mean_return, best.eval_return, rel_tol=1e-3)):
            metrics = (result.metrics if result else {}) | {"eval_return": best.eval_return}
            metrics |= {f"eval_info/{key}": value for key, value in best.eval_info.items()}
            self._note_best(self._rank(best.train_iter, metrics, best.eval_info), best.eval_return, best.eval_info)
            return
        self._files().back_up(["best"], "The env or its evaluation has changed")
        self._files().remove(["best"])
        self.summary_fields = {"best_eval_return": None}
        if result:
            self.on_evaluation(result)

    def _rank(self, train_iter: int, metrics: Mapping[str, float], costs: Mapping[str, float]) -> Rank:
        is_trained = train_iter > 0 or self.policy.settings.init_from is not None
        mean_return = metrics["eval_return"]
        reaches_goal = self._goal is not None and mean_return >= self._goal
        return is_trained, -excess_over(self._limits, costs), reaches_goal, self._score(metrics), mean_return

    def _score(self, metrics: Mapping[str, float]) -> float:
        if self._best_by is None:
            return metrics.get("eval_info/rating", -math.inf) if self._is_rated else metrics["eval_return"]
        name = self._best_by.removeprefix("-")
        if name not in metrics:
            raise UsageError(
                f"checkpoint.best_by is {self._best_by}, but an evaluation has {', '.join(metrics)}; "
                "choose one of those, or list the key in env.info_keys"
            )
        return metrics[name] if name == self._best_by else -metrics[name]

    def _note_best(self, rank: Rank, mean_return: float, info: Mapping[str, float]) -> None:
        self._best = rank
        self.summary_fields = {"best_eval_return": mean_return} | ({"best_eval_info": dict(info)} if info else {})

    def _files(self) -> Checkpoints:
        return current_task().checkpoints(self.policy, self._save_dir)
