import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["learning", "agents", "defenses", "simulator", "reports", "cli"]


def imported_folders(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level == len(file.relative_to(ROOT).parts):
            yield from [node.module.split(".")[0]] if node.module else (n.name for n in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_folder_imports_only_from_those_below_it(layer):
    imported = {name for file in (ROOT / layer).rglob("*.py") for name in imported_folders(file)}
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert imported or layer == "learning"
