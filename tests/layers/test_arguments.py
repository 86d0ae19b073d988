"""Bad arguments and input past the limits get a clear error, before any launch."""

import numpy as np
import pytest
import torch
from support import DEVICE, assert_equal, ones, pretending, python

from tilegrad import layers
from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.triton_kernels import compat, shuffle

X, W = ones(1, 4, 6, 6), ones(4, 1, 3, 3)
META = torch.ones(4, 1, 3, 3, device="meta")


def filter_grad(**changes):
    return TF.conv2d_grad_filter(X, **{"grad": ones(1, 4, 4, 4), "filter_shape": W.shape, "groups": 4} | changes)


BAD = [
    (ValueError, "groups must divide the 2 channels of x, got 3", lambda: TF.channel_shuffle(ones(1, 2, 3, 4), 3)),
    (ValueError, "groups must be at least 1, got 0", lambda: TF.channel_shuffle(X, 0)),
    (ValueError, "groups must be at least 1, got -1", lambda: layers.ChannelShuffle(-1)),
    (TypeError, "groups must be an integer, got 2.0", lambda: TF.channel_shuffle(X, 2.0)),
    (TypeError, "groups must be an integer, got True", lambda: TF.channel_shuffle_grad(X, True)),
    (ValueError, "at least 3 axes", lambda: TF.channel_shuffle(ones(2, 4), 2)),
    (ValueError, "data_format must be 'NCHW' or 'NHWC', got 'nhwc'", lambda: TF.channel_shuffle(X, 2, "nhwc")),
    (TypeError, "x must be a tensor, got ndarray", lambda: TF.channel_shuffle(np.ones((1, 2, 3)), 2)),
    (TypeError, "x must be a dense tensor", lambda: TF.channel_shuffle(X.to_sparse(), 2)),
    (ValueError, "square of factor must divide the 4 channels", lambda: TF.pixel_shuffle(X, 3)),
    (ValueError, "factor must divide the height 6", lambda: TF.pixel_unshuffle(X, 4)),
    (TypeError, "tensors must be a list or tuple", lambda: TF.cat_shuffle(X)),
    (ValueError, "at least one tensor", lambda: TF.cat_shuffle([])),
    (ValueError, "may differ only in their channels", lambda: TF.cat_shuffle([X, W])),
    (ValueError, "chunks must divide the 8 channels", lambda: TF.cat_shuffle([X, X], 3)),
    (ValueError, "must be on one device", lambda: TF.cat_shuffle([W, META])),
    (ValueError, "axes must not name an axis twice", lambda: TF.slice(X, [3, -1], [0, 0], [1, 1])),
    (ValueError, "axes has 4, which is out of range", lambda: TF.slice(X, [4], [0], [1])),
    (ValueError, "steps must not be 0", lambda: layers.Slice([0], [0], [1], [0])),
    (ValueError, "must have one length", lambda: TF.slice(X, [0, 1], [0], [1])),
    (TypeError, "axes must be a sequence, got 0", lambda: TF.slice(X, 0, 0, 1)),
    (TypeError, "starts must be an integer, got 0.5", lambda: TF.slice(X, [0], [0.5], [1])),
    (ValueError, "must have length 1 after slicing, got 2", lambda: TF.slice(X, [1], [0], [2], decrease_axes=[1])),
    (ValueError, "view=True needs positive steps", lambda: TF.slice(X, [1], [3], [0], [-1], view=True)),
    (ValueError, r"grad must have the window's shape \(2,\)", lambda: TF.slice_grad(ones(1), [5], [0], [1], [3])),
    (ValueError, "input_shape must hold no negative size", lambda: TF.slice_grad(ones(1), [-1], [0], [0], [1])),
    (ValueError, "src must have the window's shape", lambda: TF.slice_scatter(X, W, [1], [0], [2])),
    (ValueError, "indices has 4, which is out of range", lambda: TF.slices(X, [np.s_[:, 4]])),
    (ValueError, "may have one ...", lambda: TF.slices(X, [np.s_[..., 0, ...]])),
    (TypeError, "must be an integer, got \\[0, 1\\]", lambda: TF.slices(X, [np.s_[:, [0, 1]]])),
    (TypeError, "got an array", lambda: TF.slices(X, [torch.tensor([0])])),
    (ValueError, "may differ only along cat_dim", lambda: TF.slices(X, [np.s_[:, :1], np.s_[:, :2]], cat_dim=0)),
    (ValueError, "view=True cannot be joined with cat_dim", lambda: TF.slices(X, [0], cat_dim=0, view=True)),
    (TypeError, "could be one index or several", lambda: TF.slices(X, np.s_[:2, 1:])),
    (ValueError, "view=True needs positive steps, got -1", lambda: layers.Slice([1], [None], [None], [-1], view=True)),
    (ValueError, "factor must be less than", lambda: TF.pixel_shuffle(ones(1, 0, 2, 2), 2**63 - 1)),
    (ValueError, "do not broadcast", lambda: TF.divide(ones(2, 3, 4), ones(4, 1))),
    (ValueError, "axis must be -1 or place", lambda: TF.divide(ones(2, 3, 4), ones(3, 4), axis=2)),
    (ValueError, "axis must be -1 or place", lambda: TF.divide(ones(2, 3), ones(3), axis=-2)),
    (ValueError, "rounding_mode must be None, 'trunc' or 'floor'", lambda: layers.Divide(rounding_mode="round")),
    (TypeError, "x or y must be a tensor", lambda: TF.divide(1, 2)),
    (TypeError, "y must be a tensor or a real number, got str", lambda: TF.divide(X, "2")),
    (TypeError, "got torch.complex64", lambda: TF.divide(X.cfloat(), 2)),
    (ValueError, "y must fit in torch.int8", lambda: TF.divide(X.char(), 256, rounding_mode="trunc")),
    (ValueError, "must be on one device", lambda: TF.divide(W, META)),
    (ValueError, "grad must have shape", lambda: TF.divide_grad(ones(3), ones(3), ones(2, 3))),
    (ValueError, "out must have shape", lambda: TF.divide_grad(ones(2, 3), ones(3), ones(2, 3), x_shape=[3])),
    (TypeError, "y must be torch.int32 like out", lambda: TF.divide_grad(X.int(), X, X.int())),
    (ValueError, "dx must have shape", lambda: TF.divide_grad_grad(ones(3), ones(2, 3), ones(3))),
    (ValueError, "ddy must have shape", lambda: TF.divide_grad_grad(ones(3), ones(2, 3), ones(2, 3), None, ones(1))),
    (ValueError, "x must have 2 channels", lambda: TF.conv2d(X, W, groups=2)),
    (ValueError, "groups must divide the 4 filters, got 3", lambda: TF.conv2d(X, W, groups=3)),
    (ValueError, "stride must be at least 1, got 0", lambda: TF.conv2d(X, W, stride=(1, 0), groups=4)),
    (ValueError, "padding must be 'same', 'valid'", lambda: TF.conv2d(X, W, padding="full", groups=4)),
    (ValueError, "padding must be .* got -1", lambda: TF.conv2d(X, W, padding=-1, groups=4)),
    (ValueError, r"x must be at least \(7, 7\) when padded", lambda: TF.conv2d(X, W, dilation=3, groups=4)),
    (ValueError, r"bias must have shape \(4,\)", lambda: TF.conv2d(X, W, ones(3), groups=4)),
    (TypeError, "weight must have the dtype of x", lambda: TF.conv2d(X, W.half(), groups=4)),
    (TypeError, "x must be float16", lambda: TF.conv2d(X.int(), W.int(), groups=4)),
    (ValueError, "must be on one device", lambda: TF.conv2d(X, META, groups=4)),
    (ValueError, r"grad must have the output's shape \(1, 4, 4, 4\)", lambda: filter_grad(grad=X)),
    (ValueError, "filter_shape must be 4 sizes", lambda: filter_grad(filter_shape=(4, 3, 3))),
    (ValueError, "filter_format must be 'KCHW' or 'KHWC'", lambda: TF.conv2d_grad_filter_shape(W.shape, "HWCK")),
    (ValueError, "backend must be 'auto', 'triton' or 'torch', got 'cuda'", lambda: backend("cuda")),
    (TypeError, "model must be an nn.Module", lambda: layers.convert({})),
]


@pytest.mark.parametrize(("kind", "message", "call"), BAD, ids=[row[1] for row in BAD])
def test_a_bad_argument_is_named_before_any_launch(kind, message, call, launches):
    with backend("triton"), pytest.raises(kind, match=message):
        call()
    assert not launches


PAST_LIMITS = {
    "at most 16": lambda: TF.channel_shuffle(ones(1, 4, *[1] * 15), 2),
    "at most 4096": lambda: TF.slices(ones(2), [np.s_[:1]] * 4097, cat_dim=0),
    "sides of at most 127": lambda: TF.conv2d(ones(1, 1, 128, 128), ones(1, 1, 128, 128)),
    "at most 65536": lambda: TF.conv2d(X, W, stride=70000, groups=4),
}


@pytest.mark.parametrize("message", PAST_LIMITS)
def test_past_a_limit_triton_refuses_and_auto_takes_pytorch(message, as_if_on_gpu, launches):
    with backend("triton"), pytest.raises(ValueError, match=message):
        PAST_LIMITS[message]()
    with backend("torch"):
        want = PAST_LIMITS[message]()
    assert_equal(PAST_LIMITS[message](), want)
    assert not launches


def test_too_many_pieces_are_refused_before_any_is_made_and_the_limit_itself_is_taken(monkeypatch):
    with pretending() as launches, backend("triton"):
        TF.cat_shuffle([torch.empty(1, 128 + (37 if index % 2 else -37), 1) for index in range(64)], 64)
        assert launches
        monkeypatch.setattr(shuffle, "Piece", None)
        with pytest.raises(ValueError, match="at most 4096"):
            TF.cat_shuffle([torch.empty(1, 500, 1)] * 200, 500)
        with pytest.raises(ValueError, match="at most 4096"):
            TF.slices(torch.empty(2), range(10**12))


def test_forcing_kernels_on_the_cpu_asks_for_the_interpreter(monkeypatch):
    monkeypatch.setattr(compat, "INTERPRETING", False)
    with backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        TF.channel_shuffle(X.cpu(), 2)


def test_the_environment_sets_the_default_backend():
    code = "from tilegrad.layers.core.routing import state; print(state.route.backend)"
    assert python("-c", code, TILEGRAD_BACKEND="Torch").stdout.split() == ["torch"]
    assert "TILEGRAD_BACKEND must be" in python("-c", code, check=False, TILEGRAD_BACKEND=DEVICE).stderr
