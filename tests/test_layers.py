"""Imports point down the table in docs/architecture.md, and never round in a circle."""

import ast
import graphlib
from pathlib import Path

import pytest

import robustops

# From the bottom up. The parts of one layer do not import each other.
LAYERS = (
    {"support"},
    {"kernels"},
    {"ops"},
    {"checkpoint"},
    {"data"},
    {"averaging"},
    {"losses"},
    {"evaluation"},
    {"training"},
    {"datasets", "stored_names"},
    {"diagnostics"},
    {"robustops"},
    {"demo", "integrations"},
)
HEIGHTS = {part: height for height, layer in enumerate(LAYERS) for part in layer}
PACKAGE = Path(robustops.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would pass unseen"
            if node.module in SOURCES:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in SOURCES else node.module for name in names)


def part_of(module):
    return module.split(".")[:2][-1]


@pytest.fixture(scope="module")
def trees():
    return {module: ast.parse(path.read_bytes()) for module, path in SOURCES.items()}


def test_imports_point_down(trees):
    assert set(map(part_of, trees)) == set(HEIGHTS)
    upward = [
        (module, imported)
        for module, tree in trees.items()
        for imported in imported_by(ast.walk(tree))
        if part_of(imported) != part_of(module)
        and HEIGHTS[part_of(imported)] >= HEIGHTS[part_of(module)]
    ]
    assert upward == []


def test_only_ops_and_the_root_import_kernels(trees):
    importers = {
        part_of(module)
        for module, tree in trees.items()
        if "kernels" in map(part_of, imported_by(ast.walk(tree)))
    }
    assert importers == {"kernels", "ops", "robustops"}


def test_no_test_imports_another():
    imports = [
        (path.name, name)
        for path in Path(__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom | ast.Import)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [node.names[0].name])
        if name.startswith("tests") and not name.startswith("tests.support")
    ]
    assert imports == []


def test_no_modules_import_each_other_in_a_circle(trees):
    graph = {module: set(imported_by(ast.walk(tree))) for module, tree in trees.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("robustops.ops.rows") < order.index("robustops")
