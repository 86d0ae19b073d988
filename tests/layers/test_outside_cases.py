"""Outputs recorded from Paddle and ONNX, where a folder of them lies beside the checkout."""

import json

import numpy as np
import pytest
import torch
from support import DEVICE, ROOT

from tilegrad import reference
from tilegrad.harness.comparison import without_tf32
from tilegrad.layers import backend
from tilegrad.layers import functional as TF

FOLDER = ROOT.parent / "shared" / "cases"
if not FOLDER.is_dir():
    pytest.skip("the recorded outputs of Paddle and ONNX are not beside this checkout", allow_module_level=True)
CASES = json.loads((FOLDER / "public.json").read_text())


def results_of(case, given, library):
    """The case's outputs through `library`, which is the functions or their references."""
    op, attrs = case["op"], case["attrs"]
    if op == "channel_shuffle":
        return {
            "out": library.channel_shuffle(given["x"], **attrs),
            "dx": library.channel_shuffle_grad(given["dout"], **attrs),
        }
    if op in ("slice", "strided_slice"):
        window = attrs["axes"], attrs["starts"], attrs["ends"], attrs.get("strides")
        results = {"out": library.slice(given["x"], *window, decrease_axes=attrs.get("decrease_axis", ()))}
        return results | (
            {"dx": library.slice_grad(given["dout"], given["x"].shape, *window)} if "dout" in given else {}
        )
    if op == "divide":
        x, y, axis = given["x"], given["y"], attrs["axis"]
        results = {"out": library.divide(x, y, axis=axis, rounding_mode="trunc" if "int" in str(x.dtype) else None)}
        if "dout" in given:
            results["dx"], results["dy"] = library.divide_grad(
                given["dout"], y, results["out"], x_shape=x.shape, axis=axis
            )
        return results
    if op == "divide_grad_grad":
        operands = (given.get(name) for name in ("y", "out", "dx", "ddx", "ddy"))
        return dict(
            zip(("d_y", "d_out", "dd_out"), library.divide_grad_grad(*operands, axis=attrs["axis"]), strict=True)
        )
    padding = attrs["pads"] if attrs["pad_mode"] == "pad" else attrs["pad_mode"]
    options = {name: attrs[name] for name in ("filter_shape", "stride", "dilation", "groups", "data_format")}
    return {"dw": library.conv2d_grad_filter(given["x"], grad=given["dy"], padding=padding, **options)}


def second_gradients(case, given, library):
    operands = [given[name] for name in ("x", "y", "dout")]
    if library is reference:
        return reference.divide_double_backward(*operands, given["ddx"], given["ddy"])
    x, y, dout = (operand.requires_grad_() for operand in operands)
    first = torch.autograd.grad(TF.divide(x, y), (x, y), dout, create_graph=True)
    return torch.autograd.grad(first, (x, y, dout), (given["ddx"], given["ddy"]))


@pytest.mark.parametrize("route", ["triton", "torch", "reference"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_outputs_are_reproduced(case, route, launches):
    with np.load(FOLDER / "public.npz") as arrays:
        given, wanted = (
            {name: arrays[f"{case['id']}/{name}"] for name in case[side]} for side in ("inputs", "outputs")
        )
    library = reference if route == "reference" else TF
    if library is TF:
        given = {name: torch.from_numpy(array).to(DEVICE) for name, array in given.items()}
    with backend("torch" if library is reference else route):
        results = results_of(case, given, library)
        if "gx" in wanted:
            results |= zip(("gx", "gy", "gdout"), second_gradients(case, given, library), strict=True)
    for name, want in wanted.items():
        got = results[name].cpu().numpy() if library is TF else np.asarray(results[name])
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        is_exact = want.dtype.kind != "f" or "slice" in case["op"] or "shuffle" in case["op"]
        tolerance = 0 if is_exact else {4: 1e-5, 8: 1e-13}[want.itemsize] * max(1, np.abs(want).max())
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)
    assert bool(launches) == (route == "triton" and any(want.size for want in wanted.values()))


@pytest.fixture(autouse=True)
def _full_precision():
    with without_tf32():
        yield
