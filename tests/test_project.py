"""The package as users get it: the wheel, the examples and the manual."""

import ast
import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from planted_faults import COMPILED_FAULTS, FAULTS, planted
from support import ROOT, python

import tilegrad
from tilegrad.bench import cli as bench_cli
from tilegrad.harness import cli as check_cli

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


def blocks(page, kind):
    return re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.DOTALL)


def printed_by(code, folder, **variables):
    script = folder / "page.py"  # Triton needs a kernel's source in a file.
    script.write_text(code)
    return python(script, cwd=folder, **variables).stdout


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_manuals_code_runs_and_prints_what_it_shows(page, tmp_path):
    def bare(text):
        return re.sub(r"\d+", "0", " ".join(text.split()))

    scripts = "\n".join(blocks(page, "python")), *blocks(page, "python alone")
    printed = "".join(printed_by(code, tmp_path, CUDA_VISIBLE_DEVICES="") for code in scripts)
    assert [shown for shown in blocks(page, "text output") if bare(shown) not in bare(printed)] == [], printed


@pytest.mark.gpu
def test_the_readmes_example_runs_kernels_by_default(tmp_path):
    """On the stand-in runtime it is too large to be given values."""
    [example] = blocks(PAGES[0], "python gpu")
    code = "from tilegrad.triton_kernels.compat import record_launches\nwith record_launches() as names:\n"
    code += textwrap.indent(example, "    ") + "print(names.count('sliding_backward_kernel'))"
    _loss, count = printed_by(code, tmp_path, MOCKCUDA_VALUES=None).split()
    assert count == "17"  # one for each depthwise layer


def test_the_manuals_commands_parse():
    parsers = {"tilegrad-bench": bench_cli._parser(), "tilegrad-check": check_cli._parser()}
    scripts = [block.replace("\\\n", "") for page in PAGES for block in blocks(page, "sh")]
    commands = [shlex.split(line, comments=True) for script in scripts for line in script.splitlines()]
    commands = [words for words in commands if words[0] in parsers]
    assert len(commands) > 15
    with contextlib.chdir(ROOT):
        for name, *arguments in commands:
            parsers[name].parse_args(arguments)


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_manuals_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)


def test_the_readme_lists_every_page_and_the_changelog_this_version():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == tilegrad.__version__
