"""Where a machine cannot run kernels, "auto" says so once and uses PyTorch."""

import py_compile
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import ROOT, python, rand

from tilegrad.layers import functional as TF
from tilegrad.triton_kernels.launch import clear_caches

SHUFFLING = """
import warnings, torch
from tilegrad.layers import backend, functional as TF
from tilegrad.triton_kernels.cards import H100, StandIn, host
warnings.simplefilter("always")
host.stand_in, device = StandIn(H100, as_gpu=True), "cuda" if torch.cuda.is_available() else "cpu"
for width in (1, 2):
    x = torch.arange(6.0, device=device).view(1, 6, 1).repeat(1, 1, width).requires_grad_()
    out = TF.channel_shuffle(x, 2)
    assert out[0, :, 0].tolist() == [0, 3, 1, 4, 2, 5] and torch.autograd.grad(out, x, out)[0].equal(x)
try:
    with backend("triton"):
        TF.channel_shuffle(x, 2)
except Exception:
    print("forced kernels raise")
"""


def check_falls_back(done, cause):
    assert done.stderr.count("tilegrad uses PyTorch") == 1 and cause in done.stderr
    assert "forced kernels raise" in done.stdout


@pytest.mark.either
def test_triton_may_be_unable_to_start(tmp_path):
    """Without a GPU it finds no driver. With one, it finds no C compiler."""
    done = python("-c", SHUFFLING, CC=str(tmp_path / "absent"), TRITON_CACHE_DIR=str(tmp_path))
    check_falls_back(done, "kernels cannot run on this machine")


def test_an_application_may_ship_without_source_files(tmp_path):
    for source in [*ROOT.glob("layers/**/*.py"), *ROOT.glob("triton_kernels/**/*.py"), ROOT / "tilegrad/__init__.py"]:
        target = Path(tmp_path, "tilegrad", source.relative_to(ROOT).as_posix().removeprefix("tilegrad/"))
        py_compile.compile(source, f"{target}c", str(target), doraise=True)
    only_this_copy = "import sys; sys.meta_path[:] = [it for it in sys.meta_path if 'ditable' not in repr(it)]"
    check_falls_back(python("-c", only_this_copy + SHUFFLING, cwd=tmp_path), "source")


def test_a_user_may_have_no_home_directory(as_if_on_gpu, launches, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "TILEGRAD_TUNING_DIR"):
        monkeypatch.delenv(name, raising=False)
    x = rand(1, 4, 2, 2)
    with mock.patch("pwd.getpwuid", side_effect=KeyError("no such user")):
        clear_caches()
        assert TF.channel_shuffle(x, 2).equal(torch.channel_shuffle(x, 2))
    assert launches
