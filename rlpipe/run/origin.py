"""How a run was started, and so how to resume it: `origin.json`."""

import json
import os
import shlex
import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from rlpipe.config.stored import RESUME_VARIABLE
from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import FORMAT, DamagedFile, check_format
from rlpipe.utils.command import command_line
from rlpipe.utils.files import write_atomically


@dataclass
class Origin:
    recipe: dict[str, Any] | None = None
    """For a run of `rlpipe.train`: its `collectors`, its `launch` options, whether it had a `custom_model`, and
    any other arguments that it `needs` again, since no file can hold them."""
    command: list[str] = field(default_factory=list)
    folder: str = "."
    """Where `command` was typed."""
    code: dict[str, Any] | None = None
    """Where the user's algorithm, encoder or optimiser was imported from."""
    config: dict[str, Any] | None = None
    """The settings that it ran with, against which an edited `config.yaml` is compared."""

    @classmethod
    def of_this_process(cls, recipe: dict[str, Any] | None, code: dict[str, Any] | None) -> "Origin":
        command = command_line()
        if "TORCHELASTIC_RUN_ID" in os.environ:
            command = [*_torchrun(), *sys.orig_argv[2 if sys.orig_argv[1:2] == ["-u"] else 1 :]]
        return cls(recipe, command, str(Path.cwd()), code)

    @classmethod
    def read(cls, run: Run) -> "Origin":
        path = run.path / "origin.json"
        try:
            data = json.loads(path.read_text(encoding="utf-8"))
            version, origin = int(data["format"]), cls(*(data.get(each.name) for each in fields(cls)))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedFile(
                path, f"{error}; without it, `rlpipe train CONFIG --out RUN --resume` still works"
            ) from None
        check_format(path, version)
        return origin

    def write(self, run: Run) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=2, default=str)
        write_atomically(run.path / "origin.json", text.encode(), b"\n")

    def resume_command(self, run_path: Path) -> str:
        """The command that resumes the run: a quoted shell command, or a Python call for a run in a notebook."""
        if self.recipe and any("ipykernel" in word for word in self.command):
            needs = [*self.recipe.get("needs", ()), *["model"] * self.recipe["custom_model"]]
            return f"rlpipe.resume({', '.join([repr(str(run_path)), *(f'{name}=...' for name in needs)])})"
        machines = int(self.command[1].partition("=")[2]) if self.command[0] == "torchrun" else 1
        if machines == 1:
            return self._shell_command(run_path, [])
        commands = (self._shell_command(run_path, [f"--node-rank={rank}"]) for rank in range(machines))
        return "\n  ".join(f"{command}  # on machine {rank}" for rank, command in enumerate(commands))

    def _shell_command(self, run_path: Path, flags: list[str]) -> str:
        command = [*self.command[:_TORCHRUN_WORDS], *flags, *self.command[_TORCHRUN_WORDS:]]
        if self.recipe is None or self.recipe["custom_model"] or self.recipe.get("needs"):
            variable = f"{RESUME_VARIABLE}={shlex.quote(str(run_path))}"
            return f"cd {shlex.quote(self.folder)} && {variable} {shlex.join(command)}"
        program = [*command[: _TORCHRUN_WORDS + len(flags)], "-m", "rlpipe"] if command[0] == "torchrun" else ["rlpipe"]
        return shlex.join([*program, "resume", str(run_path)])


_TORCHRUN_WORDS = 4


def _torchrun() -> list[str]:
    """Its flags, as far as its variables tell them."""
    known = os.environ
    return [
        "torchrun",
        f"--nnodes={known.get('GROUP_WORLD_SIZE', 1)}",
        f"--nproc-per-node={known.get('LOCAL_WORLD_SIZE', 1)}",
        f"--master-addr={known.get('MASTER_ADDR')}",
    ]
