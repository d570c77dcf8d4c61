"""`train` and `resume`: run a config's recipe, in one process or as a job."""

import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from rlpipe.config.compile import compile_config
from rlpipe.config.loading import ConfigSource, load_config
from rlpipe.config.schema import Config
from rlpipe.config.stored import keep_stored_settings, read_config
from rlpipe.config.stored_policy import restore_settings
from rlpipe.config.trust import Untrusted, is_own, refuse_code, refuse_code_of_policy
from rlpipe.data.datasets.naming import ARRAYS, dataset_name
from rlpipe.envs.callables import is_importable, with_factory
from rlpipe.envs.factory import make_manager, with_callable
from rlpipe.envs.simulators import kept
from rlpipe.envs.trial import check_info_keys
from rlpipe.framework.hooks import Middleware, Role
from rlpipe.framework.job import launch
from rlpipe.framework.router.plan import LaunchOptions
from rlpipe.framework.runtime import idle_task
from rlpipe.framework.session.display import log_to_stderr
from rlpipe.framework.session.fine_tuning import architecture
from rlpipe.policy.base import Policy
from rlpipe.policy.functions import FunctionPolicy, PolicyFunction
from rlpipe.policy.registry import algorithm, find_code
from rlpipe.policy.settings import PolicySettings
from rlpipe.recipes.assembly import find_recipe, pipeline
from rlpipe.run.folder import Run, is_vacant
from rlpipe.run.origin import Origin, TrainCall
from rlpipe.run.resuming import Resumption, claim_resumption, note_run, without_variable
from rlpipe.run.weights import load_weights, weights_file
from rlpipe.tools.diagnosis.verdict import add_verdict, is_evaluated
from rlpipe.utils import imports
from rlpipe.utils.command import launched_rank
from rlpipe.utils.distributed import get_rank
from rlpipe.utils.dotted import assign, has, lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import keeping_global_generators, set_pkg_seed
from rlpipe.utils.plain import as_data, flattened
from rlpipe.utils.secrets import refuse_redacted
from rlpipe.utils.seeding import integer_seeds, seed_global_generators
from rlpipe.utils.spelling import check_keywords
from rlpipe.utils.torchrun import DistContext
from rlpipe.utils.variables import REFERENCE

log = logging.getLogger(__name__)
verdict_log = logging.getLogger("rlpipe.verdict")
"""Shows the verdict to a program that calls `train`. The command prints it to stdout instead."""

Env = str | Callable[..., Any]
Dataset = str | os.PathLike[str] | Mapping[str, Any]
Node = Callable[[Mapping[int, Role]], Path]

_ENV_KEYS = {"env": "env_id", "eval_env": "eval_env_id"}


@keeping_global_generators()
def train(
    config: ConfigSource,
    *,
    seed: int | None = None,
    steps: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    resume: bool = False,
    collectors: int = 0,
    env: Env | None = None,
    eval_env: Env | None = None,
    middleware: Sequence[Middleware] = (),
    init_from: str | os.PathLike[str] | Run | None = None,
    dataset: Dataset | None = None,
    updates: int | None = None,
    baseline: PolicyFunction | str | None = None,
    trust: bool = False,
    **launch_options: Any,
) -> Run:
    """Train an agent from a preset, a config file or a mapping, and return its `Run`.

    `steps` is the budget of env steps. `out` is the run folder, by default a new one under `runs/`.
    With `resume`, a run that has begun in `out` goes on. `overrides` maps dotted keys to values.
    `model` is your own network, in place of the bundled one.

    `env` is an id, or any callable that makes an env; `eval_env` is another for evaluations. `middleware` run in each
    iteration between collecting and learning. `init_from` is a run, or a weights file, whose weights to start from.

    `dataset` is a Minari id, a file, a DataFrame or a dict of arrays. An offline algorithm learns from it for `updates`
    updates, and an off-policy one starts with it in its replay buffer. With `trust`, a dataset, `init_from` or a run to
    resume may name any code, though it is not your own.

    The run ends with a verdict, which is logged and kept as `run.verdict`. `baseline` is a function from an
    observation to an action, which is scored there beside the run's weights.

    With `collectors`, that many processes collect for a learner and an evaluator, and the options of `launch`
    apply. With `attach_to` as well, only the collectors start; they join a running job, whose run is returned.
    """
    if not isinstance(collectors, int) or collectors < 0:
        raise UsageError(f"collectors must be a whole number of processes, not {collectors!r}")
    if not isinstance(middleware, list | tuple):
        raise UsageError(f"middleware takes a list, as in middleware=[curriculum], not {middleware!r}")
    given: dict[str, Any] = {"seed": seed, "max_env_step": steps, "env.env_id": env, "env.eval_env_id": eval_env}
    given |= {"policy.init_from": init_from, "policy.dataset": dataset_name(dataset), "policy.max_updates": updates}
    given["baseline"] = baseline
    given = {key: value for key, value in given.items() if value is not None}
    with log_to_stderr():
        loaded = load_config(config, {**(overrides or {}), **given})
        name = _folder_name(loaded, out, resume)
        resumption = claim_resumption(name, resumes_itself=resume)
        if folder := resumption.resolve(name):
            keep_stored_settings(loaded, folder, trust)
        inherit_architecture(loaded, trust)
        _check_kind_of_run(loaded, updates, collectors)
        with without_variable():
            cfg = compile_config(loaded, trust=trust)
        baseline_policy = _find_baseline(cfg, bool(folder) and baseline is None)
    check_keywords(train, launch_options, LaunchOptions.model_fields, flattened(as_data(cfg)))
    if launch_options and not collectors:
        raise UsageError(f"{', '.join(launch_options)} applies to a job of several processes; add --collectors N")
    if out is not None and not resumption.folder and launched_rank() == 0 and not is_vacant(Path(out).expanduser()):
        raise UsageError(f"{out} already holds something; name a new or empty folder, or add --resume to go on there")
    if (collectors or cfg.async_mode) and kept.shared(with_callable(cfg.env)):
        raise UsageError(
            f"{cfg.env.env_id} is one simulator for all that this process does, so remove --collectors and async_mode; "
            "raise env.collector_env_num, or use torchrun for several GPUs"
        )
    cfg.exp_name = name
    unnamed = [argument for argument, key in _ENV_KEYS.items() if not is_importable(cfg.env[key])]
    if cfg.policy.get("dataset") == ARRAYS:
        unnamed.append("dataset")
    if middleware:
        unnamed.append("middleware")
    call = TrainCall(collectors, launch_options, custom_model=model is not None, needs=unnamed)
    kind = algorithm(cfg.policy.type)
    find_recipe(cfg, kind)  # to refuse a wrong name before any process starts
    make_policy = partial(_make_policy, kind, imports.named, cfg.policy, model)
    node = partial(_run_node, cfg, make_policy, middleware, call, resumption)
    with without_variable():
        path = _run_job(cfg, node, collectors, launch_options) if collectors else _run_here(cfg, node)
    if not resume:
        note_run(name, path)
    if launched_rank() == 0 and not launch_options.get("attach_to"):
        with log_to_stderr():
            if verdict := add_verdict(Run(path), cfg, model, baseline_policy):
                verdict_log.info("%s", verdict)
    return Run(path)


def resume(
    run: str | os.PathLike[str] | Run,
    *,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    env: Env | None = None,
    eval_env: Env | None = None,
    middleware: Sequence[Middleware] | None = None,
    init_from: str | os.PathLike[str] | Run | None = None,
    dataset: Dataset | None = None,
    updates: int | None = None,
    baseline: PolicyFunction | str | None = None,
    trust: bool = False,
) -> Run:
    """Resume a run of `train` from its newest snapshot, and return it.

    `steps` or `updates` is the total budget, including what is already done. Pass again any arguments of `train`
    that cannot be saved, such as `model` or `middleware`. `init_from` applies only if the run has to start over.
    With `trust`, a run that is not your own may name any code.
    """
    run = Run.open(run.path if isinstance(run, Run) else run)
    origin = Origin.read(run)
    if origin.train is None or (origin.train.custom_model and model is None):
        raise UsageError(f"A script of your own made this run; resume it with\n  {origin.resume_command(run.path)}")
    passed: dict[str, Any] = {"env": env, "eval_env": eval_env, "middleware": middleware, "dataset": dataset}
    replaced = [f"env.{key}" for name, key in _ENV_KEYS.items() if passed[name] is not None]
    is_trusted = trust or is_own(run, read_config(run))
    if not is_trusted:
        _refuse_code_of_run(run, origin, replaced, [*(overrides or {}), *(["baseline"] if baseline else [])])
    _check_passed_again(run, origin, [name for name in origin.train.needs if passed[name] is None])
    configs = origin.config, load_config(run.config_path, overrides)
    before, now = (imports.as_name(lookup(each, "policy.type")) for each in configs)
    if is_trusted:
        find_code(before, origin.code)
    if now != before and algorithm(now) is not algorithm(before):  # before its keys are judged by the other's schema
        raise UsageError(f"{run.path} has policy.type {before}, and cannot go on with {now}; start a new run")
    job = {"collectors": origin.train.collectors, **origin.train.launch}
    job |= {
        **passed,
        "middleware": () if middleware is None else middleware,
        "init_from": init_from,
        "updates": updates,
        "baseline": baseline,
        "trust": trust,
    }
    return train(run.config_path, steps=steps, out=run.path, overrides=overrides, model=model, resume=True, **job)


def _refuse_code_of_run(run: Run, origin: Origin, replaced: list[str], overridden: list[str]) -> None:
    """Check all that `resume` takes from a run that is not trusted. The caller gives the keys in the two lists."""
    refuse_code(read_config(run), run.path, [*replaced, *overridden])
    name = lookup(origin.config, "policy.type")
    envs = {key: lookup(origin.config, f"env.{key}") for key in _ENV_KEYS.values()}
    refuse_code({"policy": {"type": name}, "env": envs}, run.origin_path, replaced)
    refuse_code_of_policy(name, origin.code, run.origin_path)
    launch_options = origin.train.launch if origin.train else {}
    if REFERENCE.search(repr(launch_options)) or LaunchOptions.parse(launch_options, "launch").attach_to:
        raise Untrusted(run.origin_path, "the launch options", launch_options)


def _find_baseline(cfg: Config, is_stored: bool) -> FunctionPolicy | None:
    """Import the baseline now, so that a wrong name is refused before training. A resumed run can do without it."""
    if cfg.baseline is None:
        return None
    try:
        function = FunctionPolicy(cfg.baseline, "baseline")
    except UsageError as error:
        if not is_stored:
            raise
        log.warning("The run goes on without its baseline: %s", error)
        return None
    if not is_evaluated(cfg):
        log.warning("The baseline will not be scored, since the run is not evaluated")
        return None
    return function


def _check_kind_of_run(config: Any, updates: int | None, collectors: int) -> None:
    if (name := imports.as_name(lookup(config, "policy.type"))) is None:  # `compile_config` says why
        return
    schema = algorithm(name).Settings
    if not schema.collects and (collectors or config.get("async_mode")):
        raise UsageError(f"{name} collects nothing, so remove --collectors and async_mode; torchrun adds learners")
    if updates is not None and schema.clock.flag != "--updates":
        raise UsageError(f"--updates is the budget of an offline algorithm, such as bc or cql; give {name} --steps")


def _check_passed_again(run: Run, origin: Origin, absent: list[str]) -> None:
    """Raise if arguments that could not be saved are missing. An env class that is still defined is found by name."""
    for name, key in _ENV_KEYS.items():
        with suppress(UsageError):
            if name in absent and with_factory(lookup(origin.config, f"env.{key}")):
                absent.remove(name)
    if absent:
        arguments, command = ", ".join(f"{name}=..." for name in absent), origin.resume_command(run.path)
        raise UsageError(
            f"{run.path} was started with {arguments}, which cannot be saved; in Python, call "
            f"rlpipe.resume(run, {arguments})" + ("" if command.startswith("rlpipe.") else f", or run\n  {command}")
        )


def inherit_architecture(config: Any, trust: bool = False) -> None:
    """Fill in the keys of `policy.model` that a config leaves out, from the weights that it starts from."""
    source = PolicySettings.parse({"init_from": lookup(config, "policy.init_from")}, "policy").init_from
    if not source:
        return
    try:
        settings = algorithm(imports.as_name(lookup(config, "policy.type"))).Settings
        _, header = load_weights(path := weights_file(source))
    except UsageError:  # the session refuses such a source, unless it resumes and needs none
        return
    restore_settings(path, header, trust)
    declared = getattr(settings.model_fields["model"].annotation, "model_fields", ())
    stored = architecture(header, settings)
    model = {key: stored[key] for key in stored if key in declared and not has(config, f"policy.model.{key}")}
    if not (trust or "seal" in header):
        refuse_code({"policy": {"model": model}}, path)
    refuse_redacted(model, "policy.model", "set it in your config")
    for key, value in model.items():
        assign(config, f"policy.model.{key}", value)


def _make_policy(
    kind: type[Policy[Any]], classes: dict[str, Any], cfg: PolicySettings, model: nn.Module | None
) -> Policy[Any]:
    imports.named.update(classes)  # a launched node cannot import those that a script or a notebook defined
    return kind(cfg, model)


def _run_here(cfg: Config, node: Node) -> Path:
    with DistContext(cfg.rank_timeout):
        return node({})


def _run_job(cfg: Config, node: Node, collectors: int, launch_options: dict[str, Any]) -> Path:
    if cfg.env.info_keys:  # or only the collectors would find out, once the learner has made the folder
        with closing(make_manager(cfg.env, 1)) as envs:
            check_info_keys(envs)
    kept.close_spare()  # each node makes its own
    options, roles = _plan_job(cfg, collectors, launch_options)
    return Path(launch(partial(node, roles), **options)[0] or "")


def _run_node(
    cfg: Config,
    make_policy: Callable[[], Policy[Any]],
    own: Sequence[Middleware],
    call: TrainCall,
    resumption: Resumption,
    roles: Mapping[int, Role],
) -> Path:
    """Run the pipeline in this process: all of it, or the part for this node's entry in `roles`."""
    with log_to_stderr(), idle_task().start() as task:
        task.session.store.train_call = call
        task.session.store.resumption = resumption
        if roles:
            task.add_role(roles[task.router.node_id])
        set_pkg_seed(cfg.seed, use_cuda=cfg.policy.cuda or cfg.policy.device not in (None, "cpu"))
        policy = make_policy()
        if task.router.node_id or get_rank():  # an env in this process may draw from np.random or random
            seed_global_generators(integer_seeds(task.seeds("global generators", cfg.seed), 1)[0])
        for middleware in pipeline(cfg, policy, bool(roles), own):
            task.use(middleware)
        task.run()
        if (folder := task.output_dir()) and not Run(folder).checkpoint_dir.exists():
            log.warning("The recipe saved no weights, so the run cannot be evaluated; add CkptSaver, and resume")
    return task.run_path or Path()


def _plan_job(cfg: Config, collectors: int, options: dict[str, Any]) -> tuple[dict[str, Any], dict[int, Role]]:
    """The options with which to launch a job, and the role of each node."""
    roles = [Role.COLLECTOR] * collectors
    if options.get("attach_to"):
        options = {"topology": "alone", "node_ids": 1000 * (1 + secrets.randbelow(10**6)), **options}
    else:
        pace = cfg.policy.eval.evaluator
        own_recipe = cfg.recipe or algorithm(cfg.policy.type).recipe  # whose evaluator may have its own schedule
        if pace.eval_freq or pace.eval_every_steps or own_recipe:
            roles.insert(0, Role.EVALUATOR)
        roles.insert(0, Role.LEARNER)
    options = {"topology": "star", **options, "parallel_workers": len(roles)}
    return options, dict(zip(LaunchOptions.parse(options).each_node_id(), roles, strict=True))


def _folder_name(config: Mapping[str, Any], out: str | os.PathLike[str] | None, resumes: bool) -> str:
    if out is not None:
        return os.fspath(out)
    if resumes:
        raise UsageError("--resume needs --out DIR, the folder of the run to start or resume")
    return str(Path("runs", Path(str(config.get("exp_name") or Config().exp_name)).name))
