"""Check a config's unknown keys, to tell typos and misplaced keys from the user's own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rlpipe.config.ding import keys as ding_keys
from rlpipe.utils.settings import Settings, folded

_ADDED_LATER = {"channel_axis", "encoder", "encoder_kwargs", "value_scale", "lr_target_kl", "lr_warmup"}
_ADDED_LATER |= {"optimizer", "optimizer_kwargs", "param_groups", "kl_guard", "compat_0_1"}
_ADDED_LATER |= {
    "device",
    "precision",
    "storage",
    "async_mode",
    "trackers",
    "eval_every_steps",
    "mask_method",
    "batches_ahead",
    "init_from",
    "eval_env_id",
    "info_keys",
    "obs_keys",
    "dataset",
    "max_updates",
    "her",
    "hindsight",
    "rnd_exploration",
    "whole_episodes",
    "weight",
    "hidden_size_list",
}
"""Names that configs written for version 0.1 were free to use for themselves, so that misplacing one is no error."""


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Unknown keys under `env` or `policy`, and DI-engine's that are not honoured."""


def review_keys(config: dict[str, Any], schema: type[Settings]) -> Findings:
    """Check each key of `config` that `schema` lacks, and remove DI-engine's unused keys from `policy.model`."""
    findings = Findings()
    known = list(schema_keys(schema))
    for path, section, siblings in list(_unknown_keys(config, schema)):
        prefix, _, key = path.rpartition(".")
        allowed = ding_keys.ONLY_VALUES.get(path)
        if allowed and section[key] not in allowed:
            findings.errors.append(f"{path} is {section[key]!r}, but this algorithm supports only {allowed[0]!r}")
        elif allowed or path in ding_keys.IGNORED or path in ding_keys.NOT_HONOURED:
            if path in ding_keys.NOT_HONOURED and section[key] not in ding_keys.NOT_HONOURED[path]:
                findings.unused.append(path)
            if prefix == "policy.model":
                del section[key]
        elif (near := nearest(key, siblings)) and (prefix or _is_slip(key, section[key], near, schema)):
            if near in _ADDED_LATER and prefix.partition(".")[0] in ("env", "policy") and prefix != "policy.model":
                findings.unused.append(f"{path} (did you mean {prefix}.{near}?)")
            else:
                findings.errors.append(f"{path} is not a setting; did you mean {path.removesuffix(key)}{near}?")
        elif homes := homes_of(key, known):
            if key not in _ADDED_LATER:
                findings.errors.append(f"{path} is in the wrong section; move it to {' or '.join(homes)}")
            elif prefix != "policy.model" and (prefix or not isinstance(section[key], dict)):
                findings.unused.append(f"{path} (did you mean {' or '.join(homes)}?)")
        elif prefix and prefix.partition(".")[0] not in ("env", "policy"):
            findings.errors.append(f"{path} is not a setting; {prefix} has {', '.join(siblings)}")
        elif prefix and prefix != "policy.model":  # the model's keys are for whichever model is built from them
            findings.unused.append(path)
    return findings


def homes_of(key: str, known: Iterable[str]) -> list[str]:
    """The dotted keys that end in `key`. RND's, which repeat the policy's names, are seldom the ones meant."""
    homes = [each for each in known if each.rpartition(".")[2] == key]
    return [each for each in homes if ".rnd_exploration." not in each] or homes


def schema_keys(schema: type[Settings], prefix: str = "") -> Iterator[str]:
    """The dotted path of every section and setting."""
    for name in schema.model_fields:
        yield prefix + name
        if section := _section(schema, name):
            yield from schema_keys(section, f"{prefix}{name}.")


def _section(schema: type[Settings], name: str) -> type[Settings] | None:
    kind = schema.model_fields[name].annotation
    return kind if isinstance(kind, type) and issubclass(kind, Settings) else None


def _unknown_keys(
    values: dict[str, Any], schema: type[Settings], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    for key, value in values.items():
        if key not in schema.model_fields:
            yield prefix + key, values, list(schema.model_fields)
        elif (section := _section(schema, key)) and isinstance(value, dict):
            yield from _unknown_keys(value, section, f"{prefix}{key}.")


def _is_slip(key: str, value: Any, near: str, schema: type[Settings]) -> bool:
    """Whether a top-level key is a misspelling of `near`, rather than the user's own, as `rnd` is beside `env`."""
    section = _section(schema, near)
    if folded(key) == near:
        return True
    if isinstance(value, dict):  # a section is known by its keys
        return section is not None and 2 * sum(name in section.model_fields for name in value) > len(value)
    is_short = len(near) <= 4  # two edits turn such a word into many others
    return section is None and (not is_short or _edits(folded(key), near) == 1 or sorted(folded(key)) == sorted(near))


def nearest(key: str, siblings: list[str]) -> str | None:
    """The closest of `siblings` within two edits of `key`, or None."""
    key = key[:100]  # no setting is near a longer one, and comparing it takes time
    best = min(siblings, key=lambda sibling: _edits(folded(key), sibling.lower()))
    return best if _edits(folded(key), best.lower()) <= 2 else None


def _edits(a: str, b: str) -> int:
    """Levenshtein distance."""
    row = list(range(len(b) + 1))
    for i, letter in enumerate(a, 1):
        above, row = row, [i]
        for j, other in enumerate(b):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (letter != other)))
    return row[-1]
