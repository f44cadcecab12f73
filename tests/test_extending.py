"""Follows docs/extending.md as a reader would. A block that starts with `# NAME` is that file."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from backfire.simulator import load_result

PAGE = (Path(__file__).parent.parent / "docs" / "extending.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(?:# (\w+\.\w+)\n)?(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
FILES = {name: text for _, name, text in BLOCKS if name}


@pytest.fixture(autouse=True)
def files(own_directory):
    for name, text in FILES.items():
        Path(name).write_text(text, encoding="utf-8")


def only_block(language):
    (text,) = (text for written_in, name, text in BLOCKS if written_in == language and not name)
    return text


def test_each_method_takes_under_twenty_lines():
    lengths = [len(text.splitlines()) for name, text in FILES.items() if name.endswith(".py")]
    assert len(lengths) == 4 and max(lengths) < 20


def test_the_methods_pass_their_checks():
    exec(only_block("python"), {})


def test_the_scenario_runs_with_all_four():
    _, *arguments = shlex.split(only_block("sh"))
    subprocess.run([sys.executable, "-m", "backfire.cli", *arguments], check=True)
    result = load_result("mine")
    assert result.clean_accuracy > 0.7
    assert result.attackers[0].asr < 0.2  # the defense dropped the poison
    assert [finding.detector for finding in result.audit] == ["Static"]
    assert result.scenario["model"]["arguments"] == {"width": 12}
