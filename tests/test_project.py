"""The package as users get it: the wheel, the examples and the manual."""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from planted_faults import COMPILED_FAULTS, FAULTS, planted
from support import ROOT, python

PACKAGES = ["reference", "triton_kernels", "layers", "harness", "bench"]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_wheel_runs_a_layer_and_the_check_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    python("-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    python("-m", "pip", "install", "-q", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert {
        path.relative_to(site / "tilegrad") for path in (site / "tilegrad").rglob("*.*") if path.suffix != ".pyc"
    } == {
        path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.*") if path.suffix != ".pyc"
    } | {Path("__init__.py"), Path("py.typed")}
    code = "import torch, tilegrad.layers as L; x = torch.arange(4).view(1, 4, 1)\n"
    code += "print(L.__file__, L.ChannelShuffle(2)(x).flatten().tolist())"
    out = python("-c", code, cwd=tmp_path, PYTHONPATH=str(site), TRITON_INTERPRET="1", TILEGRAD_BACKEND="triton").stdout
    assert out.startswith(str(site)) and out.strip().endswith("[0, 2, 1, 3]")
    check = site / "bin" / "tilegrad-check", "slice", "--dtype", "int8"
    assert "1 of 1 rows passed" in python(*check, cwd=tmp_path, PYTHONPATH=str(site)).stdout


def test_every_layer_runs_without_triton():
    code = """
        import sys
        sys.modules["triton"] = None
        import pytest, torch
        from layer_cases import PAIRS, sample, step
        from tilegrad.layers import backend
        for make in PAIRS.values():
            x = sample()
            torch.testing.assert_close(*(step(model, x) for model in make()))
        with backend("triton"), pytest.raises(RuntimeError, match="not installed"):
            PAIRS["Divide"]()[0](x)
    """
    python("-c", textwrap.dedent(code))


def test_imports_run_one_way_and_the_reference_needs_only_numpy():
    for index, package in enumerate(PACKAGES):
        allowed = PACKAGES[: index + 1] if package in ("reference", "harness", "bench") else PACKAGES[1 : index + 1]
        for path in (ROOT / package).rglob("*.py"):
            imports = [
                node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, (ast.Import, ast.ImportFrom))
            ]
            names = [
                f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                for node in imports
                for alias in node.names
            ]
            assert all(name[1] in allowed for name in names if name[0] == "tilegrad" and name[1:]), path
            if package == "reference":
                assert {name[0] for name in names} <= {
                    "numpy",
                    "tilegrad",
                    "typing",
                    "collections",
                    "builtins",
                    "math",
                }, path


def test_the_top_package_has_its_few_names_and_imports_torch_only_for_them():
    code = "import sys, tilegrad; tilegrad.reference.divide; print('torch' in sys.modules, tilegrad.__version__)\n"
    code += "print(all(getattr(tilegrad, n) is getattr(tilegrad.layers, n) for n in tilegrad.__all__[1:]))"
    assert python("-c", code).stdout.split() == ["False", importlib.metadata.version("tilegrad"), "True"]


def test_every_planted_fault_still_applies_to_the_source():
    assert len(FAULTS) >= 20 and all(fault.wrong in planted(fault) for fault in [*FAULTS, *COMPILED_FAULTS])


def test_no_invented_time_is_shipped():
    shipped = [*PAGES, *ROOT.glob("docs/**/*.csv"), *ROOT.glob("triton_kernels/tables/*"), *ROOT.glob("docs/*/*.md")]
    assert [path for path in shipped if "Mock " in path.read_text()] == []


def test_the_stand_in_runtime_says_why_it_cannot_be_built():
    command = ROOT / "tests/mockcuda/run", sys.executable
    done = subprocess.run(command, env=os.environ | {"CC": "no-compiler"}, capture_output=True, text=True)
    assert done.returncode == 77 and "there is no C compiler" in done.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_manuals_code_runs(page, tmp_path):
    script = tmp_path / "page.py"  # Triton needs a kernel's source in a file.
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    python(script, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
