"""The Python programs of earlier releases, which tests/releases keeps."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RELEASES = ROOT / "tests" / "releases"


def declare_entry_points(folder):
    """Writes what pip would, since the tests import the package from its build folder."""
    toml = pytest.importorskip("tomllib" if sys.version_info >= (3, 11) else "tomli")
    project = toml.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    info = folder / "kvtier-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: kvtier\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "program", sorted(RELEASES.glob("*/python_api.py")), ids=lambda path: path.parent.name
)
def test_a_program_written_against_a_release_still_works(program, tmp_path):
    declare_entry_points(tmp_path)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path)]))
    result = subprocess.run(
        [RELEASES / "run.sh", program.parent, sys.executable, program],
        env={**os.environ, "PYTHONPATH": path, "PYTHONOPTIMIZE": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
