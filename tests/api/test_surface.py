import ast
import inspect
import re

from rlpipe.policy import Policy
from rlpipe.policy.base import ALGORITHMS
from tests.api.surface import PIN, exports, members, shown_words, surface
from tests.test_manual import PAGES, ROOT, python_of


def test_the_public_surface_is_the_pinned_one():
    advice = "a line that is gone or changed may break users; if it is meant, run `python tests/api/surface.py`"
    assert surface().splitlines() == PIN.read_text(encoding="utf-8").splitlines(), advice


def test_every_exported_name_is_in_the_manual_or_the_examples():
    unshown = [name for name in exports() if name.rpartition(".")[2] not in shown_words()]
    assert unshown == [], "document each where it belongs, or stop exporting it"


def test_the_bundled_algorithms_are_direct_subclasses_that_leave_devices_and_ranks_alone():
    for kind in {each for each in ALGORITHMS.values() if each.__module__.startswith("rlpipe.")}:
        is_variant = not any(map(inspect.isfunction, vars(kind).values()))  # such as IPPO, which only sets a flag
        assert kind.__bases__ == (Policy,) or (is_variant and kind.__base__.__bases__ == (Policy,))
        tree = ast.parse(inspect.getsource(inspect.getmodule(kind)))
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        inherited = {
            name for name in used - vars(kind).keys() if name in vars(Policy) or name in ("compute_backend", "device")
        }
        assert inherited <= set(members(Policy)) - {"device"}


def test_the_manual_the_examples_and_the_algorithms_import_only_public_names():
    paths = [*ROOT.glob("examples/*.py"), *ROOT.glob("rlpipe/policy/algorithms/[!_]*.py"), ROOT / "tests" / "own.py"]
    paths += ROOT.glob("rlpipe/reward_model/[!_]*.py")
    programs = {path: path.read_text(encoding="utf-8") for path in paths}
    programs |= {page: python_of(page) for page in PAGES}
    # An algorithm is part of rlpipe.policy, and so imports that package's names from the modules that define them.
    for path in ROOT.glob("rlpipe/policy/algorithms/[!_]*.py"):
        programs[path] = re.sub(r"from rlpipe\.(policy|compute)\.[\w.]+ ", "from rlpipe.policy ", programs[path])
    for path in paths:
        if path.is_relative_to(ROOT / "rlpipe"):  # where nothing may import the root package
            programs[path] = programs[path].replace("from rlpipe.utils.errors ", "from rlpipe ")
    public = {*exports(), *(name.rpartition(".")[0] for name in exports())}
    private = [
        f"{path.name}:{node.lineno} {node.module}.{alias.name}"
        for path, source in programs.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "rlpipe"
        for alias in node.names
        if f"{node.module}.{alias.name}" not in public
    ]
    assert private == []


def test_the_dotted_names_in_the_manual_are_public():
    public = re.findall(r"(?m)^rlpipe\.[\w.]+", PIN.read_text(encoding="utf-8"))
    named = {name for page in PAGES for name in re.findall(r"`(rlpipe\.[\w.]*\w)", page.read_text(encoding="utf-8"))}
    assert {name for name in named if not any(f"{each}.".startswith(f"{name}.") for each in public)} == set()
