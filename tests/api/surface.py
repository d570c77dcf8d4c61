"""Rewrite surface.txt, the list of what users may rely on: `python tests/api/surface.py`."""

import argparse
import importlib
import inspect
from pathlib import Path
from typing import get_origin, get_overloads

import rlpipe
import rlpipe.policy
from rlpipe.cli import build_parser
from rlpipe.config.keys import schema_keys
from rlpipe.config.loading import presets
from rlpipe.config.schema import Config
from rlpipe.framework.router.plan import LaunchOptions

PIN = Path(__file__).with_name("surface.txt")

# Of these classes, only the members named are public; the package's other modules need the rest.
# Their subclasses add nothing but a constructor.
ONLY = {
    "Bundled": "",
    "BundledModel": "",
    "EnvDescription": "action_space actions.choices actions.dimensions name observation_space",
    "EnvManager": "call close get_attr may_mark_rows num_envs reset set_attr step valid",
    "Policy": "Model Settings acting action_kinds bootstrap build collect_mode device discrete_form eval_mode explore"
    " explores_with fixed_settings greedy inspect learn learn_mode load_state_dict model names observe on_policy"
    " output_problem remaining reward_scale sees_state separate_networks settings skips_invalid_rows start_from"
    " learning state_dict state_size static_graph views",
    "ReplayBuffer": "count learned load_state_dict push sample size state_dict use view",
    "Run": "config_path metrics open path summary weights_path",
    "Task": "add_role ctx emit envs finish has_role labels log match_labels off on once role router.is_active"
    " router.node_id run run_path seeds serial start use use_wrapper wait_for wrap",
    "UpdateStep": "__call__ steps",
}
# Optional parameters that came after a release. The form without them keeps its line, so that the pin only gains.
ADDED = {
    "middleware": {"takes_tensors"},
    "UpdateStep.__init__": {"decay"},
    "train": {"env", "eval_env", "middleware", "init_from", "dataset", "updates"},
    "resume": {"env", "eval_env", "middleware", "init_from", "dataset", "updates"},
    "load_policy": {"seed"},
    "EnvAdapter.__init__": {"cfg", "obs_keys"},
    "OffPolicyLearner.__init__": {"reward_model"},
    "VectorEnvManager.__init__": {"obs_keys"},
    "TrainedPolicy.__init__": {"seed"},
    "TrainedPolicy.act": {"sample", "state"},
}

FIRST_ALGORITHMS = ("dqn", "ppg", "ppo", "sac", "td3")  # later ones get lines of their own, for the same reason


def public_modules():
    root = Path(rlpipe.__file__).parent
    for path in sorted(root.rglob("*.py")):
        if "\n__all__ = " in path.read_text(encoding="utf-8"):
            parts = path.relative_to(root.parent).with_suffix("").parts
            yield importlib.import_module(".".join(parts).removesuffix(".__init__"))


def signature(function, without=()):
    """Each form of it, without annotations, whose text varies with the libraries' versions."""
    forms = []
    for form in map(inspect.signature, get_overloads(function) or [function]):
        public = [each for name, each in form.parameters.items() if name != "self" and not name.startswith("_")]
        bare = [each.replace(annotation=each.empty) for each in public if each.name not in without]
        forms.append(str(form.replace(parameters=bare, return_annotation=form.empty)))
    return " or ".join(forms)


def signatures(name, function):
    return dict.fromkeys(name + signature(function, x) for x in (ADDED.get(function.__qualname__, ()), ()))


def members(kind):
    declared = {name for base in kind.__mro__ for name in [*vars(base), *inspect.get_annotations(base)]}
    ours = [each for each in kind.__mro__ if each.__module__.startswith("rlpipe.")]
    if kind.__name__ in ONLY:
        names = ONLY[kind.__name__].split()
    elif any(base.__name__ in ONLY for base in kind.__mro__):
        names = []
    else:
        own = {*vars(kind), *inspect.get_annotations(kind)}
        names = sorted(name for name in own if name == "__call__" or not name.startswith("_"))
    for name in names:
        if name.partition(".")[0] in declared or any(f"self.{name}" in inspect.getsource(each) for each in ours):
            value = getattr(kind, name, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield from signatures(f"    .{name}", value) if is_method else [f"    .{name}"]


def python_lines():
    exported = {f"{each.__name__}.{name}": getattr(each, name) for each in public_modules() for name in each.__all__}
    for name, value in exported.items():
        spellings = [each for each in exported if exported[each] is value]
        first = min(spellings, key=lambda each: (not each.endswith(f".{getattr(value, '__name__', '')}"), len(each)))
        if first != name:
            yield f"{name} = {first}"
        elif not inspect.isclass(value) or get_origin(value):
            yield from signatures(name, value) if inspect.isfunction(value) else [name]
        else:
            constructs = inspect.isfunction(value.__init__) and value.__init__.__module__.startswith("rlpipe.")
            yield from signatures(name, value.__init__) if constructs else [name]
            yield from members(value)
    *released, added = LaunchOptions.model_fields
    yield from (f"rlpipe.framework.launch takes {', '.join(each)}" for each in (released, [added]))


def commands():
    """Each command's parser, by name."""
    return next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)).choices


def command_lines():
    for name, parser in commands().items():
        yield f"rlpipe {name}"
        for action in parser._actions[1:]:
            value = "" if action.nargs == 0 else "|".join(action.choices or [action.metavar or action.dest.upper()])
            yield "    " + " ".join(filter(None, [*action.option_strings, value, "(required)" * action.required]))


def config_lines():
    yield from sorted(schema_keys(Config))
    exported = (getattr(rlpipe.policy, name) for name in rlpipe.policy.__all__)
    algorithms = sorted(
        (each for each in exported if "names" in getattr(each, "__dict__", ()) and each.names),
        key=lambda each: each.names,
    )
    first = [each for each in algorithms if each.names[0] in FIRST_ALGORITHMS]
    for group in (first, [each for each in algorithms if each not in first]):
        yield f"policy.type is one of {', '.join(name for each in group for name in each.names)}"
        keys = {each.names[0]: set(schema_keys(each.Settings, "policy.")) for each in group}
        for key in sorted(set().union(*keys.values())):
            yield f"{key}: {' '.join(name for name in keys if key in keys[name])}"


def surface():
    sections = {"Python": python_lines(), "Commands": command_lines(), "Config keys": config_lines()}
    sections["Presets"] = presets()
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items())


if __name__ == "__main__":
    PIN.write_text(surface(), encoding="utf-8")
