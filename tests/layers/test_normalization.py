"""`batch_norm_act` and `batch_norm_act_conv2d`, on the inputs that have broken other fused norms."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import CHANNELS_LAST, DEVICE, assert_equal, ones, pretending, rand, tensor
from torch.utils.checkpoint import checkpoint

from tilegrad.layers import backend
from tilegrad.layers import functional as TF
from tilegrad.layers.core.compat import saved_for_backward
from tilegrad.layers.core.counting import CallCounter

STOCK = {None: lambda z: z, "relu": F.relu, "relu6": F.relu6, "silu": F.silu, "hardswish": F.hardswish, "gelu": F.gelu}


def fresh(channels=1, dtype=torch.float32):
    return ones(channels, dtype=dtype) - 1, ones(channels, dtype=dtype)


def batch(values, **options):
    return tensor([[[[value]]] for value in values], **options)


def through_a_filter(x, *arguments, **options):
    """A 3x3 filter that passes its centre on."""
    centre = F.pad(ones(x.shape[1], 1, 1, 1, dtype=x.dtype), (1, 1, 1, 1))
    return TF.batch_norm_act_conv2d(x, *arguments, conv_weight=centre, padding=1, groups=x.shape[1], **options)


each_function = pytest.mark.parametrize("function", [TF.batch_norm_act, through_a_filter])


def close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got.flatten().tolist(), [float(value) for value in want], rtol=tolerance, atol=tolerance)


@each_function
def test_variance_survives_a_large_mean_and_a_constant_channel_gives_zero(function, kernels):
    mean, variance = fresh()
    close(function(batch([9999, 10001] * 2), mean, variance, training=True), [-1, 1] * 2)
    close(variance, [1.033333])
    assert not function(batch([100] * 9), *fresh(), training=True).any()


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_sums_of_many_programs_are_merged_with_their_means(channels_last, kernels):
    x = rand(48, 2, 24, 24, channels_last=channels_last) + 1e4 + torch.arange(48, device=DEVICE).view(-1, 1, 1, 1) / 9
    mean, variance = fresh(2)
    TF.batch_norm_act(x, mean, variance, training=True, momentum=1)
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=1e-3, atol=0)
    torch.testing.assert_close(mean, x.double().mean((0, 2, 3)).float(), rtol=2e-7, atol=0)


@each_function
def test_the_running_variance_is_unbiased(function, each_backend):
    statistics = fresh()
    close(function(batch([1, 3]), *statistics, training=True), [-1, 1])
    close(torch.cat(statistics), [0.2, 1.1])


def test_half_precision_sums_do_not_overflow(kernels):
    x, (mean, variance) = tensor([300, -300], torch.float16).repeat(35_000)[:, None], fresh()
    out = TF.batch_norm_act(x, mean, variance, training=True, momentum=1)
    assert_equal(out, x / 300)
    close(variance, [90001.3])


@each_function
def test_a_zero_scale_has_gradients_and_the_result_may_be_edited_in_place(function, each_backend):
    x, weight, bias = batch([1, 3], grad=True), tensor([0], grad=True), tensor([1], grad=True)
    out = function(x, *fresh(), weight, bias, True, activation="relu")
    close(
        torch.cat([it.flatten() for it in torch.autograd.grad(out, (x, weight, bias), batch([1, 5]))]),
        [0, 0, 4, 6],
        1e-4,
    )
    weight = tensor([-1], grad=True)
    out = function(x, *fresh(), weight, None, True, activation="silu").add_(1)
    close(out, [1.73105, 0.73106], 1e-4)
    close(torch.autograd.grad(out.sum(), weight)[0], [-0.85533], 1e-4)


@each_function
@pytest.mark.parametrize(
    ("activation", "values", "slopes"),
    [
        ("relu", [0], [0]),
        ("relu6", [0, 6], [0, 0]),
        ("hardswish", [-3, 3], [0, 1]),
        ("silu", [-100, 100], [0, 1]),
        ("gelu", [-100, 100], [0, 1]),
    ],
)
def test_gradients_at_the_knees_are_pytorchs_and_nan_stays_nan(function, activation, values, slopes, each_backend):
    x = batch(values, grad=True)
    out = function(x, *fresh(), eps=0, activation=activation)
    close(torch.autograd.grad(out.sum(), x)[0], slopes, 1e-7)
    assert function(batch([math.nan]), *fresh(), activation=activation).isnan().all()


def test_an_infinity_reaches_only_the_taps_that_meet_it(kernels):
    x, filters = ones(1, 1, 6, 6), ones(1, 1, 3, 3, grad=True)
    x[0, 0, 5], x[0, 0, 0, 0] = math.nan, math.inf  # No window reads the last row.
    out = TF.batch_norm_act_conv2d(x, *fresh(), eps=0, activation="relu", conv_weight=filters, stride=2)
    assert torch.autograd.grad(out.sum(), filters)[0].flatten().tolist() == [math.inf] + [4] * 8


@each_function
def test_one_value_is_legal_in_eval_mode_and_an_empty_batch_changes_nothing(function, each_backend):
    close(function(batch([1]), *fresh()), [1])
    statistics, weight = fresh(), ones(1, grad=True)
    out = function(ones(0, 1, 2, 2), *statistics, weight, None, True, activation="relu")
    assert out.shape == (0, 1, 2, 2) and torch.cat(statistics).tolist() == [0, 1]
    assert torch.autograd.grad(out.sum(), weight)[0].tolist() == [0]


BAD = {
    "running_mean must have one value for each of the 3 channels": {"x": lambda: rand(2, 3, 4, 4)},
    "more than 1 value for each channel": {"x": lambda: rand(1, 2, 1, 1)},
    "at least 2 axes": {"x": lambda: rand(2)},
    "x must be float16": {"x": lambda: rand(2, 2).long()},
    "x must be a tensor": {"x": lambda: [1.0]},
    "activation must be one of": {"activation": lambda: "ReLU"},
    "got <class": {"activation": lambda: torch.nn.ReLU},
    "residual must have the shape of x": {"residual": lambda: rand(2, 2, 1, 1)},
    r"got \(2, 2, 4, 1\)": {"residual": lambda: rand(2, 2, 4, 1, dtype=torch.float64)},
    "residual must be a tensor": {"residual": lambda: 1.0},
    "weight must have one value": {"weight": lambda: rand(2, 1)},
    "bias must have the dtype of x": {"bias": lambda: rand(2, dtype=torch.float64)},
    "must be on one device": {"weight": lambda: torch.ones(2, device="meta")},
    "must both be given": {"running_var": lambda: None},
    "needed unless training": {"running_mean": lambda: None, "running_var": lambda: None, "training": lambda: False},
    "must not require a gradient": {"running_var": lambda: rand(2, grad=True)},
    "must not be expanded": {"running_var": lambda: rand(1).expand(2)},
    "momentum must be a number": {"momentum": lambda: None},
    "eps must be positive": {"eps": lambda: 0},
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_named_before_any_launch_and_changes_nothing(words, launches):
    mean, variance = fresh(2)
    arguments = {"x": rand(2, 2, 4, 4), "running_mean": mean, "running_var": variance, "training": True}
    with backend("triton"), pytest.raises((ValueError, TypeError), match=words):
        TF.batch_norm_act(**arguments | {name: make() for name, make in BAD[words].items()})
    assert not launches and torch.cat((mean, variance)).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": 1}, "x must have 1 channels"),
        ({"stride": 0}, "at least 1"),
        ({"dilation": 2**17, "padding": 2**17}, "at most"),
    ],
)
def test_a_bad_convolution_leaves_the_running_statistics_alone(options, words, launches):
    statistics = fresh(2)
    with backend("triton"), pytest.raises(ValueError, match=words):
        TF.batch_norm_act_conv2d(
            rand(2, 2, 4, 4), *statistics, training=True, conv_weight=rand(2, 1, 3, 3), **{"groups": 2} | options
        )
    assert not launches and torch.cat(statistics).tolist() == [0, 0, 1, 1]


def step(function, inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out.float().sin().sum(), inputs)


@pytest.mark.parametrize("activation", STOCK)
@pytest.mark.parametrize("training", [True, False])
def test_a_residual_and_each_subset_of_gradients_match_pytorch(activation, training, each_backend):
    given = [3 * rand(*shape, dtype=torch.float64) - 3 for shape in ((3, 2, 5), (3, 2, 5), (2,), (2,))]
    for needs in itertools.product([True, False], repeat=4):
        x, residual, weight, bias = inputs = [
            it.detach().requires_grad_(need) for it, need in zip(given, needs, strict=True)
        ]
        arguments = x, *fresh(2, torch.float64), weight, bias, training
        outs = (
            TF.batch_norm_act(*arguments, activation=activation, residual=residual),
            STOCK[activation](F.batch_norm(*arguments) + residual),
        )
        wanted = [it for it in inputs if it.requires_grad]
        torch.testing.assert_close(*[torch.autograd.grad(out.sin().sum(), wanted) if wanted else out for out in outs])


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_gradients_that_are_differentiated_again_count_a_shared_operand_once(activation, kernels):
    x, weight = rand(4, 2, dtype=torch.float64, grad=True), rand(2, dtype=torch.float64, grad=True)

    def penalty(function):
        slopes = torch.autograd.grad(function(x * weight).sin().sum(), (x, weight), create_graph=True)
        return slopes, torch.autograd.grad(sum(slope.square().sum() for slope in slopes), (x, weight))

    statistics = fresh(2, torch.float64)
    got = penalty(
        lambda y: TF.batch_norm_act(y, *statistics, weight, None, True, 0.5, activation=activation, residual=y)
    )
    torch.testing.assert_close(
        got, penalty(lambda y: STOCK[activation](F.batch_norm(y, None, None, weight, None, True) + y))
    )
    torch.testing.assert_close(statistics[0], (x * weight).mean(0) / 2)  # Computing it again moved nothing.


def test_a_residual_of_another_dtype_promotes_the_sum(each_backend):
    x, residual = rand(4, 2, dtype=torch.bfloat16), rand(4, 2)
    got = TF.batch_norm_act(x, *fresh(2), activation="silu", residual=residual)
    torch.testing.assert_close(got, F.silu(F.batch_norm(x, *fresh(2)) + residual))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("groups", [4, 2, 1])
def test_any_convolution_is_taken_under_autocast_with_pytorchs_dtypes(dtype, groups, each_backend):
    inputs = rand(2, 4, 5, 5, dtype=dtype, grad=True), rand(4, grad=True), rand(4, 4 // groups, 3, 3, grad=True)

    def ours(x, weight, filters):
        return TF.batch_norm_act_conv2d(x, *fresh(4), weight, activation="silu", conv_weight=filters, groups=groups)

    def stock(x, weight, filters):
        return F.conv2d(F.silu(F.batch_norm(x, *fresh(4), weight)), filters, groups=groups)

    with torch.autocast(DEVICE, torch.bfloat16):
        outs = ours(*inputs), stock(*inputs)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.sum(), inputs)) for out in outs], rtol=0.03, atol=0)


def test_only_the_input_is_saved_and_a_step_is_the_kernels_alone():
    x, weight, filters = (
        rand(2, 8, 6, 6, grad=True, channels_last=True),
        rand(8, grad=True),
        rand(8, 1, 3, 3, grad=True),
    )
    statistics, grad = fresh(8), rand(2, 8, 4, 4, channels_last=True)
    with pretending() as launches, backend("triton"), CallCounter() as aten:
        out = TF.batch_norm_act_conv2d(
            x, *statistics, weight, None, True, activation="relu6", conv_weight=filters, groups=8
        )
        assert [it.data_ptr() for it in saved_for_backward([out]) if it.numel() > 72] == [x.data_ptr()]
        torch.autograd.grad(out, (x, weight, filters), grad)
    forward, backward = ["moments", "table", "sliding"], ["sliding_backward", "finish", "corrections", "norm_gradient"]
    assert launches == [f"{name}_kernel" for name in forward + backward] and not aten.calls


@pytest.mark.parametrize(
    ("images", "side", "dtype", "has_kernels"),
    [
        (32, 35, torch.float16, False),
        (128, 35, torch.float16, True),
        (32, 36, torch.float16, True),
        (32, 35, torch.bfloat16, True),
    ],
)
def test_auto_leaves_planes_that_fill_no_vectors_to_cudnn(images, side, dtype, has_kernels):
    x = torch.zeros(images, 8, side, side, dtype=dtype, requires_grad=True)
    with pretending() as launches:
        torch.autograd.grad(TF.batch_norm_act(x, None, None, training=True, activation="relu"), x, x)
    assert bool(launches) == has_kernels


@pytest.mark.parametrize("shape", [(2, 2, 2, 1), (1, 3, 2, 2), (1, 2, 2, 1, 2)])
@pytest.mark.parametrize("is_transformed", [False, True])
def test_the_stride_of_an_axis_of_size_1_does_not_change_the_gradient(shape, is_transformed):
    """On a CPU it changes that of `F.batch_norm`."""

    def layouts(values):
        orders = itertools.permutations(range(len(shape)))
        copies = (torch.empty_permuted(shape, order, dtype=values.dtype).copy_(values) for order in orders)
        return {it.stride(): it for it in copies if it.is_contiguous() or it.movedim(1, -1).is_contiguous()}.values()

    def gradient(function, x, grad):
        if is_transformed:
            return torch.func.vjp(lambda x: function(x, None, None, training=True), x)[1](grad)[0]
        return torch.autograd.grad(function(x.requires_grad_(), None, None, training=True), x, grad)[0]

    x, grad = torch.randn(2, *shape, dtype=torch.float64)
    want = gradient(F.batch_norm, x.clone(), grad)
    with backend("torch"):
        for pair in itertools.product(layouts(x), layouts(grad)):
            torch.testing.assert_close(gradient(TF.batch_norm_act, *pair), want)


@pytest.mark.parametrize("training", [False, True])
def test_strided_vectors_give_the_same_gradient_under_a_transform(training):
    """On a CPU in channels_last, those of `F.batch_norm` do not."""
    x, grad = torch.randn(2, 2, 3, 3, 4, dtype=torch.float64).movedim(-1, 2)
    strided = (torch.rand(4, 4, dtype=torch.float64) + 0.5).T

    def gradient(function, vectors):
        statistics = (None, None) if training else vectors[:2]
        return torch.func.vjp(lambda x: function(x, *statistics, *vectors[2:], training), x)[1](grad)[0]

    torch.testing.assert_close(gradient(TF.batch_norm_act, strided), gradient(F.batch_norm, strided.contiguous()))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, CHANNELS_LAST])
def test_a_slice_of_channels_is_read_in_place(memory_format, kernels):
    x, residual, grad = rand(3, 12, 4, 4).to(memory_format=memory_format).chunk(3, 1)
    x.requires_grad_()
    with pretending(), CallCounter() as aten:
        torch.autograd.grad(
            TF.batch_norm_act(x, None, None, training=True, activation="silu", residual=residual), x, grad
        )
    assert not aten.calls
    outs = (
        TF.batch_norm_act(x, None, None, training=True, residual=residual),
        F.batch_norm(x, None, None, training=True) + residual,
    )
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, x, grad)) for out in outs], rtol=1e-4, atol=1e-5)


@each_function
def test_results_repeat_bit_for_bit(function, kernels):
    inputs = rand(9, 3, 9, 40, grad=True), rand(3, grad=True)
    assert_equal(*[step(lambda x, w: function(x, None, None, w, None, True, activation="gelu"), inputs) for _ in "ab"])


def test_a_checkpoint_may_be_rerun_on_another_route(kernels):
    x = rand(3, 2, 4, 4, dtype=torch.float64, grad=True)
    routes = iter(["triton", "torch"])

    def block(x):
        with backend(next(routes, "torch")):
            return through_a_filter(x, None, None, training=True, activation="silu")

    torch.testing.assert_close(step(lambda x: checkpoint(block, x, use_reentrant=False), [x]), step(block, [x]))


@each_function
def test_compilers_and_transforms_get_the_formula(function):
    x = rand(4, 2, 3, 3, dtype=torch.float64, grad=True)

    def block(x, *statistics):
        return function(x, *statistics or (None, None), training=True, activation="hardswish").sin()

    statistics, twins = fresh(2, torch.float64), fresh(2, torch.float64)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    want = step(lambda x: block(x, *statistics), [x])
    torch.testing.assert_close((step(lambda x: compiled(x, *twins), [x]), twins), (want, statistics))
    torch.testing.assert_close(torch.func.grad(lambda x: block(x).float().sin().sum())(x), want[1][0])
    jacobians = [torch.autograd.functional.jacobian(block, x, vectorize=is_batched) for is_batched in (True, False)]
    torch.testing.assert_close(*jacobians)
