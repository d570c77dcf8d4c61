"""The fingerprints of a run's parts that its config cannot hold: `fingerprints.json`."""

import json
from dataclasses import asdict, dataclass, field

from rlpipe.run.folder import Run
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils.files import write_atomically

BUNDLED = "rlpipe:"
"""The start of a pipeline's entry for one of rlpipe's own middleware."""
MODEL, ENVS = "model", "env.made_by"
"""The keys for the network and for a script's env functions, which no config has."""

_FILE = "fingerprints.json"


@dataclass(frozen=True)
class Fingerprints:
    """What tells runs with equal configs apart. Each fingerprint is `name#digest`."""

    settings: dict[str, str] = field(default_factory=dict)
    """By `MODEL`, `ENVS`, or the config key that holds only a name, such as `env.env_id` for a lambda."""
    pipeline: list[str] = field(default_factory=list)
    """Each middleware, in order. It is empty if the config's recipe gave all of them."""

    @classmethod
    def read(cls, run: Run) -> "Fingerprints | None":
        """Return None if the run has no such file."""
        path = run.path / _FILE
        if not path.exists():
            return None
        try:
            data = json.loads(path.read_text(encoding="utf-8"))
            return cls({key: str(text) for key, text in data["settings"].items()}, list(map(str, data["pipeline"])))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedFile(path, error) from None

    def write(self, run: Run) -> None:
        """Write the file, unless the config holds everything."""
        if self.settings or self.pipeline:
            write_atomically(run.path / _FILE, json.dumps(asdict(self), indent=2).encode(), b"\n")
