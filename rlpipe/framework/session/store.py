"""The run folder and its snapshots, as every DDP rank of the learner sees them."""

import logging
import time
from contextlib import ExitStack

from rlpipe.envs.stored import description_from_json
from rlpipe.framework.core import TaskCore
from rlpipe.framework.session.archive import Archive
from rlpipe.framework.session.fine_tuning import start_from
from rlpipe.framework.session.identity import identify
from rlpipe.framework.session.recovery import Snapshots
from rlpipe.framework.session.setup import Setup
from rlpipe.framework.session.state import TaskState
from rlpipe.policy.checks import check_new_run
from rlpipe.run.fingerprints import Fingerprints
from rlpipe.run.folder import Run
from rlpipe.run.origin import TrainCall
from rlpipe.run.resuming import Resumption, claim_resumption, note_run
from rlpipe.run.weights import load_weights
from rlpipe.utils.distributed import from_rank_zero, get_rank, sync_state
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


class Store:
    """Opens a new run or resumes one, and takes its snapshots. Only rank 0 has the `archive`."""

    def __init__(self, task: TaskCore) -> None:
        self._task = task
        self.resumption: Resumption | None = None
        """What `rlpipe.train` has decided to resume. Left out, RLPIPE_RESUME decides."""
        self.train_call: TrainCall | None = None
        """How `rlpipe.train` was called, for `origin.json`."""
        self._state = TaskState(task)
        self.archive: Archive | None = None
        self.snapshots: Snapshots | None = None
        self.had_ended = False
        """Whether the snapshot that was loaded is from the end of a call of `task.run`."""
        self._recorded: dict[str, object] | None = None
        self._earlier_seconds = self._began = 0.0
        self._fingerprints: Fingerprints | None = None

    @property
    def wall_seconds(self) -> float:
        """The time that the run has taken, including its earlier parts."""
        return self._earlier_seconds + time.perf_counter() - self._began

    def start_timing(self) -> None:
        self._began = time.perf_counter()

    def stop_timing(self) -> float:
        self._earlier_seconds = self.wall_seconds
        return self._earlier_seconds

    def open(self, setup: Setup, stack: ExitStack) -> bool:
        """Lock the folder until `stack` closes. The first call makes or resumes it; True if a snapshot loaded."""
        state, is_first = self._state, self.snapshots is None
        state.begin()
        if setup.cfg.snapshot.enabled:
            state.check_policies()
        if is_first:
            self._open_archive(setup)
        if archive := self.archive:
            stack.enter_context(archive.run.lock())
            log.info("The run folder is %s", archive.run.path)
        if not is_first:
            return False

        path, resumes = from_rank_zero((archive.run.path, archive.resumes) if archive else (None, False))
        assert path is not None
        self._task.run_path, self.snapshots = path, Snapshots(path, setup.cfg.snapshot, state)
        if resumes and self._restore(self.snapshots, setup):
            return True
        if resumes and archive:
            archive.start_over()
            _prepare_new_run(setup)
        for policy in setup.policies:
            if policy.settings.init_from:
                sync_state(policy)
        self._fingerprints = identify(self._task, setup, self.train_call) if archive else None
        return False

    def write_fingerprints(self) -> None:
        """Write those of a new run, once. It waits for an iteration to end, since a refused run leaves no files."""
        if self.archive and self._fingerprints:
            self._fingerprints.write(self.archive.run)
            self._fingerprints = None

    def rewind(self) -> None:
        """Put the folder back as it was at the snapshot that `open` loaded."""
        if self.archive:
            self.archive.rewind(self._recorded)

    def take_snapshot(self, setup: Setup, ends: bool = False) -> bool:
        """Save the state of every rank, and return whether all succeeded."""
        assert self.snapshots is not None
        if archive := self.archive:
            archive.replace_lost_folder()
        return self.snapshots.take(
            {
                "solved": bool(self._task.solved),
                "stop_value": setup.cfg.env.stop_value,
                "ends": ends,
                "recorder": archive and archive.recorder.state_dict(),
                "task": archive and archive.task,
                "wall_seconds": self.wall_seconds,
            }
        )

    def _open_archive(self, setup: Setup) -> None:
        name = setup.cfg.exp_name
        resumption = self.resumption or claim_resumption(name)
        if get_rank() != 0:
            return
        if not resumption.resolve(name):
            _prepare_new_run(setup)
        self.archive = Archive(setup, self.train_call, resumption)
        if self.archive.resumes:
            _check_spaces(self.archive.run, setup)
        if self.archive.resumes and not resumption.is_named:
            self._check_same_run(self.archive.run, setup)
        if self.resumption is None:
            note_run(name, self.archive.run.path)

    def _check_same_run(self, run: Run, setup: Setup) -> None:
        """Refuse a folder that was only inferred, unless this call has the parts that made it."""
        if identify(self._task, setup, self.train_call) != (Fingerprints.read(run) or Fingerprints()):
            raise UsageError(
                f"{run.path} is another run of this script, with other middleware, envs or model; give each run a name "
                "of its own, and have the script make the same runs in the same order each time"
            )
        if self.train_call and run.summary_path.exists() and run.summary["status"] == "finished":
            self._task.finish = True  # a middleware may have ended it within its budget

    def _restore(self, snapshots: Snapshots, setup: Setup) -> bool:
        if (saved := snapshots.restore()) is None:
            return False
        self._earlier_seconds, self.had_ended, self._recorded = saved["wall_seconds"], saved["ends"], saved["recorder"]
        same_task = from_rank_zero(self.archive is not None and saved["task"] == self.archive.task)
        if self._recorded and not same_task:
            self._recorded["best"] = None
        self._task.solved = saved["solved"] and same_task and saved["stop_value"] == setup.cfg.env.stop_value
        return True


def _prepare_new_run(setup: Setup) -> None:
    for policy in setup.policies:
        if setup.description:
            check_new_run(policy, setup.description)
        if policy.settings.init_from:
            start_from(policy.settings.init_from, policy, setup.description)


def _check_spaces(run: Run, setup: Setup) -> None:
    """Refuse to resume in an env whose spaces differ from those in the run's weights."""
    try:
        recorded = load_weights(run.weights_path())[1]["env"]
    except UsageError:  # it has no weights, or damaged ones that the saver will replace
        return
    if recorded and setup.description and not (before := description_from_json(recorded)).is_inferred:
        before.check_same_spaces(setup.description, f"The policy of {run.path}", f"{setup.description.name} now")
