"""How a run was started, and so how to resume it: `origin.json`."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import FORMAT, DamagedFile, check_format
from rlpipe.run.upgrade import OLDEST_FORMAT, upgrade_origin
from rlpipe.utils.command import command_line
from rlpipe.utils.files import write_atomically
from rlpipe.utils.plain import as_data
from rlpipe.utils.seal import is_sealed, sealed
from rlpipe.utils.secrets import secrets_in

RESUME_VARIABLE = "RLPIPE_RESUME"
_TORCHRUN_WORDS = 4  # the program and the flags that `_torchrun_command` puts before its arguments


@dataclass(frozen=True)
class TrainCall:
    """The arguments of `rlpipe.train` that are not in the config."""

    collectors: int = 0
    launch: dict[str, Any] = field(default_factory=dict)
    """The options for launching a job with collectors."""
    custom_model: bool = False
    """Whether it was given a `model`."""
    needs: list[str] = field(default_factory=list)
    """The other arguments that no file can hold, which a resume must be given again."""

    @property
    def unsaved_arguments(self) -> list[str]:
        return [*self.needs, "model"] if self.custom_model else self.needs


@dataclass(frozen=True)
class Origin:
    """The content of `origin.json`."""

    train: TrainCall | None
    """How `rlpipe.train` was called, or None for a script that builds its own pipeline."""
    command: list[str]
    folder: str
    """The folder in which `command` was typed."""
    code: dict[str, Any] | None
    """Where the user's algorithm, encoder or optimiser was imported from."""
    config: dict[str, Any]
    """The settings that the run last had, against which an edited `config.yaml` is compared."""
    earlier_runs: list[tuple[str, str]]
    """The name and the folder of each run that the same process had opened before this one."""
    is_own: bool = True
    """Whether this user wrote it, and it has not been altered."""

    @classmethod
    def of_this_process(
        cls,
        train: TrainCall | None,
        code: dict[str, Any] | None,
        config: Mapping[str, Any],
        earlier_runs: list[tuple[str, str]],
    ) -> "Origin":
        command = _torchrun_command() if "TORCHELASTIC_RUN_ID" in os.environ else command_line()
        return cls(train, command, str(Path.cwd()), code, as_data(config), earlier_runs)

    @classmethod
    def read(cls, run: Run) -> "Origin":
        """Read the run's `origin.json`, in the present format."""
        data = _read_json(run)
        is_own = is_sealed(data)
        try:
            upgrade_origin(data, run)
            train = None if data["train"] is None else TrainCall(**data["train"])
            return cls(
                train, data["command"], data["folder"], data["code"], data["config"], data["earlier_runs"], is_own
            )
        except (KeyError, TypeError) as error:
            raise _damaged(run, error) from None

    def write(self, run: Run) -> None:
        content = {"format": FORMAT, **asdict(self)}
        del content["is_own"]
        text = json.dumps(sealed(content), indent=2, default=str)
        write_atomically(run.origin_path, text.encode(), b"\n", private=bool(secrets_in(content)))

    def resume_command(self, run_path: Path) -> str:
        """The command that resumes the run: a quoted shell command, or a Python call for a run in a notebook."""
        if self.train and any("ipykernel" in word for word in self.command):
            arguments = "".join(f", {name}=..." for name in self.train.unsaved_arguments)
            return f"rlpipe.resume({str(run_path)!r}{arguments})"
        if self.command[:1] != ["torchrun"]:
            return self._shell_command(run_path, [], self.command)
        torchrun, script = self.command[:_TORCHRUN_WORDS], self.command[_TORCHRUN_WORDS:]
        machines = int(torchrun[1].removeprefix("--nnodes="))
        if machines == 1:
            return self._shell_command(run_path, torchrun, script)
        lines = []
        for rank in range(machines):
            command = self._shell_command(run_path, [*torchrun, f"--node-rank={rank}"], script)
            lines.append(f"{command}  # on machine {rank}")
        return "\n  ".join(lines)

    def _shell_command(self, run_path: Path, torchrun: list[str], script: list[str]) -> str:
        """Return `rlpipe resume` if the run folder has all that it needs, or else the user's own command again."""
        if self.train and not self.train.unsaved_arguments:
            program = [*torchrun, "-m", "rlpipe"] if torchrun else ["rlpipe"]
            return shlex.join([*program, "resume", str(run_path)])
        variable = f"{RESUME_VARIABLE}={shlex.quote(str(run_path))}"
        return f"cd {shlex.quote(self.folder)} && {variable} {shlex.join([*torchrun, *script])}"


def stored_format(run: Run) -> int:
    """Return the format of `origin.json`, which is also that of `config.yaml`. If it is lost, assume the oldest."""
    try:
        return int(_read_json(run)["format"])
    except DamagedFile:
        return OLDEST_FORMAT


def _read_json(run: Run) -> dict[str, Any]:
    try:
        data: dict[str, Any] = json.loads(run.origin_path.read_text(encoding="utf-8"))
        version = int(data["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(run, error) from None
    check_format(run.origin_path, version)
    return data


def _damaged(run: Run, error: Exception) -> DamagedFile:
    return DamagedFile(run.origin_path, f"{error}; without it, `rlpipe train CONFIG --out RUN --resume` still works")


def _torchrun_command() -> list[str]:
    """Rebuild the torchrun command line from the environment variables."""
    script = sys.orig_argv[1:]
    if script[:1] == ["-u"]:  # torchrun adds it
        script = script[1:]
    return [
        "torchrun",
        f"--nnodes={os.environ.get('GROUP_WORLD_SIZE', 1)}",
        f"--nproc-per-node={os.environ.get('LOCAL_WORLD_SIZE', 1)}",
        f"--master-addr={os.environ.get('MASTER_ADDR')}",
        *script,
    ]
