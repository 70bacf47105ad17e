"""The direction of imports, including those that a module makes indirectly."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import skctr

ROOT = Path(skctr.__file__).parent
LAYERS = [
    "nn _hashing _rules _extras _devices _keepalive _distributed _openmp _parallel _torch_modes",
    "_objectives",
    "metrics",
    "_data",
    "_features",
    "_parameters",
    "_inference",
    "_persistence",
    "_training",
    "_estimators",
    "_cross_fitted _events preprocessing datasets inspection export ranking",
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
SYNTAX_TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text("utf-8"))
    )
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def list_imports(nodes):
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


ALL_IMPORTS = {module: list_imports(ast.walk(tree)) for module, tree in SYNTAX_TREES.items()}
TOP_LEVEL_IMPORTS = {module: list_imports(tree.body) for module, tree in SYNTAX_TREES.items()}


def find_transitive_imports(module, graph):
    """Return every name that ``module`` reaches, and the parent packages that Python also runs."""
    reached, pending = set(), [module]
    while pending:
        name = pending.pop()
        if name and name not in reached:
            reached.add(name)
            pending += [*graph.get(name, ()), name.rpartition(".")[0]]
    return reached


def test_imports_have_no_cycle_and_never_go_to_a_later_layer():
    TopologicalSorter(ALL_IMPORTS).prepare()
    for module, imports in ALL_IMPORTS.items():
        for other in imports & set(ALL_IMPORTS):
            layer, other_layer = (LAYER_INDICES[name.split(".")[1]] for name in (module, other))
            assert other_layer <= layer, (module, other)


@pytest.mark.parametrize(
    ("prefixes", "forbidden"),
    [
        (("skctr.nn",), {"numpy", "pandas", "pyarrow", "scipy", "sklearn", "skorch"}),
        (("skctr._data.fields", "skctr._data.splits", "skctr._features.encoder"), {"torch"}),
        (("skctr.metrics", "skctr.datasets", "skctr.preprocessing"), {"torch"}),
        (("skctr._inference", "skctr._persistence"), {"skorch", "skctr._training"}),
    ],
)
def test_layer_does_not_reach_forbidden_modules(prefixes, forbidden):
    modules = [module for module in ALL_IMPORTS if module.startswith(prefixes)]
    assert modules
    for module in modules:
        assert not find_transitive_imports(module, ALL_IMPORTS) & forbidden, module


def test_only_training_modules_load_skorch_on_import():
    loads_skorch = {
        module
        for module in TOP_LEVEL_IMPORTS
        if "skorch" in find_transitive_imports(module, TOP_LEVEL_IMPORTS)
    }
    assert "skctr._training.fit" in loads_skorch  # which imports it only indirectly
    assert all(module.startswith("skctr._training.") for module in loads_skorch)


def test_no_private_name_of_a_dependency_is_imported():
    for module, imports in ALL_IMPORTS.items():
        external = [name for name in imports if not name.startswith("skctr")]
        assert not [name for name in external if "._" in name], module
