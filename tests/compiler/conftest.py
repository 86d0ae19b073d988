import pytest
from compiling import traced_only

from tilegrad.layers.core import compiler_compat


@pytest.fixture
def quick_inductor(monkeypatch):
    monkeypatch.setattr(compiler_compat, "compile_with_inductor", traced_only)


@pytest.fixture(params=["tilegrad_eager", "tilegrad"])
def name(request, quick_inductor):
    return request.param
