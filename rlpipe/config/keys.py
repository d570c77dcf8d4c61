"""Check a config's unknown keys, and refuse those that nothing would read."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlpipe.config.ding import keys as ding_keys
from rlpipe.config.schema import TOP_LEVEL_KEYS, schema_for
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.dotted import assign
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Settings, folded, is_section
from rlpipe.utils.spelling import keys_named, nearest

RAN_WITH = "keys_that_the_run_had"
"""A temporary config key, from `keep_stored_settings` to `review_keys`: the unknown keys that a resumed run has had.

They are no errors, even if a setting with such a name has been added since.
"""

_SYNONYMS = {
    "max_env_step": "steps total_steps total_timesteps timesteps max_steps",
    "max_updates": "updates",
    "exp_name": "name out",
    "env_id": "id env_name",
    "eval_env_id": "eval_env",
    "collector_env_num": "n_envs num_envs",
    "n_evaluator_episode": "n_eval_episodes",
    "type": "algo algorithm",
    "learning_rate": "lr",
    "discount_factor": "gamma discount",
    "gae_lambda": "lam lambda",
    "n_sample": "n_steps train_freq",
    "epoch_per_collect": "epochs n_epochs",
    "update_per_collect": "gradient_steps",
    "clip_ratio": "clip_range",
    "entropy_weight": "ent_coef",
    "value_weight": "vf_coef",
    "grad_clip_value": "max_grad_norm",
    "replay_buffer_size": "buffer_size",
    "random_collect_size": "learning_starts",
    "target_update_freq": "target_update_interval",
    "target_theta": "tau",
    "actor_update_freq": "policy_delay",
    "encoder_hidden_size_list": "net_arch",
}
"""The names that papers, other libraries and rlpipe's own flags have for a setting."""


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    """One message for each refused key. It starts with the dotted key."""
    unused: list[str] = field(default_factory=list)
    """DI-engine's keys that are not honoured, and unknown keys that a resumed run has had."""


def review_keys(config: dict[str, Any], schema: type[Settings]) -> Findings:
    """Check each key of `config` that `schema` lacks, and remove DI-engine's unused keys from `policy.model`."""
    findings = Findings()
    known = list(schema_keys(schema))
    ran_with = config.pop(RAN_WITH, ())
    for path, section, siblings in list(unknown_keys(config, schema)):
        prefix, _, key = path.rpartition(".")
        value = section[key]
        allowed = ding_keys.ONLY_VALUES.get(path)
        if allowed and value not in allowed:
            findings.errors.append(f"{path} is {value!r}, but this algorithm supports only {allowed[0]!r}")
        elif allowed or path in ding_keys.IGNORED or path in ding_keys.NOT_HONOURED:
            if path in ding_keys.NOT_HONOURED and value not in ding_keys.NOT_HONOURED[path]:
                findings.unused.append(path)
            if prefix == "policy.model":
                del section[key]
        elif path in ran_with:
            if prefix and prefix != "policy.model":
                findings.unused.append(path)
        elif error := _unknown_key_error(path, value, siblings, known, schema):
            findings.errors.append(error)
    return findings


def errors_for(key: str, value: Any, schema: type[Settings]) -> list[str]:
    """The errors that `review_keys` gives for a config with only this dotted key."""
    config: dict[str, Any] = {}
    assign(config, key, dict(value) if isinstance(value, Mapping) else value)
    return review_keys(config, schema).errors


def check_assignment(ran_with: Collection[str], cfg: Settings, key: str, value: Any) -> None:
    """Refuse to add a key to a compiled config, if `compile_config` would have refused it."""
    policy: PolicySettings = cfg["policy"]
    if key not in ran_with and (errors := errors_for(key, value, schema_for(type(policy)))):
        raise UsageError("\n".join(errors))


def _unknown_key_error(
    path: str, value: Any, siblings: list[str], known: list[str], schema: type[Settings]
) -> str | None:
    """Say what to write in place of a key that `schema` lacks. Return None if it is the user's own."""
    if path == "policy.dataset":
        return (
            f"{path} is set, but this algorithm learns only from its own actions; "
            "use gail, or train bc on the dataset and start from that run with --init-from"
        )
    prefix, _, key = path.rpartition(".")
    is_own_section = not prefix and isinstance(value, dict)
    near = nearest(key, siblings)
    if near and is_own_section and not _is_misspelt_section(key, value, near, schema):
        near = None
    meant = [] if is_own_section or prefix == "policy.model" else _synonyms(key, known)
    if prefix == "env":  # where `name` or `max_steps` is more likely an argument of the env
        meant = [each for each in meant if each.startswith("env.")]
    if meant or near:
        return f"{path} is not a setting; did you mean {' or '.join(meant) or path.removesuffix(key) + str(near)}?"
    if places := _right_places(path, value, known):
        return f"{path} is in the wrong section; move it to {' or '.join(places)}"
    if is_own_section or prefix == "policy.model":  # the model's keys are for whichever model is built from them
        return None
    if prefix == "env":
        return f"{path} is not a setting; if it is an argument of the env, write env.kwargs.{key}"
    if not prefix:
        return f"{path} is not a setting; put a key of your own in a top-level section, such as mine.{key}"
    advice = f"{prefix} has {', '.join(siblings)}"
    if prefix.startswith("policy"):
        advice += ". Declare a key of your own in the Settings of the class that policy.type names"
    return f"{path} is not a setting; {advice}"


def _synonyms(key: str, known: list[str]) -> list[str]:
    """The dotted keys of the setting that others call `key`."""
    name = next((name for name, others in _SYNONYMS.items() if folded(key) in others.split()), None)
    if name == "type":
        return ["policy.type"]
    return keys_named(name, known) if name else []


def schema_keys(schema: type[Settings], prefix: str = "") -> Iterator[str]:
    """The dotted path of every section and setting."""
    for name in schema.model_fields:
        yield prefix + name
        if section := _section(schema, name):
            yield from schema_keys(section, f"{prefix}{name}.")


def is_free_form(path: str) -> bool:
    """Whether a dotted key is passed on as it is: an argument of an env, wrapper or tracker, or the user's own key."""
    if path.partition(".")[0] not in TOP_LEVEL_KEYS:
        return True
    return "kwargs." in path or path.startswith(("env.info_keys.", "env.wrappers.", "trackers."))


def _section(schema: type[Settings], name: str) -> type[Settings] | None:
    kind = schema.model_fields[name].annotation
    return kind if is_section(kind) else None


def unknown_keys(
    values: dict[str, Any], schema: type[Settings], prefix: str = ""
) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    """Yield the dotted path of each key that `schema` lacks, its section, and the keys that the section may have."""
    for key, value in values.items():
        if key not in schema.model_fields:
            yield prefix + key, values, list(schema.model_fields)
        elif (section := _section(schema, key)) and isinstance(value, dict):
            yield from unknown_keys(value, section, f"{prefix}{key}.")


def _is_misspelt_section(key: str, value: dict[str, Any], near: str, schema: type[Settings]) -> bool:
    """Whether a top-level section is a misspelling of `near`, rather than the user's own, as `ens` is beside `env`."""
    if folded(key) == near:
        return True
    section = _section(schema, near)  # which is recognised by most of its keys
    return section is not None and 2 * sum(name in section.model_fields for name in value) > len(value)


def _right_places(path: str, value: Any, known: list[str]) -> list[str]:
    """The settings that have the same name as the unknown key `path`, in other sections."""
    prefix, _, key = path.rpartition(".")
    places = keys_named(key, known)
    if not prefix and isinstance(value, dict) and not key.endswith("kwargs"):
        # The user's own section may share its name with a single setting, such as `optimizer`.
        sections = {each.rpartition(".")[0] for each in known}
        return [place for place in places if place in sections]
    return places
