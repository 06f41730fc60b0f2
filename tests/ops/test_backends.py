"""The outputs and gradients of every back end's operations, compared with float64 formulas."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CUDA_DEVICE, create_test_backend
from torch import nn

from fairseq.modules.embeddings import RelativePositionBias
from fairseq.ops.backend import AdamStep, AttentionPattern, Hidden, Scoring
from fairseq.ops.cpu.weights import LowMemoryWeights
from fairseq.ops.cuda import linear as cuda_linear
from fairseq.ops.layout import Layout
from fairseq.ops.norms import RMSNorm
from fairseq.ops.parameters import ParameterBuffer
from fairseq.ops.reference import loss as reference_loss

TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Triton's interpreter has no bfloat16.
CUDA_PRECISIONS = ["float32", "float16", "bfloat16"] if CUDA_DEVICE.type == "cuda" else ["float32", "float16"]
BACKENDS = [f"{name}-{precision}" for name in ("reference", "cpu") for precision in ("float32", "bfloat16")]
BACKENDS += [f"cuda-{precision}" for precision in CUDA_PRECISIONS]


@pytest.fixture(params=BACKENDS)
def backend(request):
    name, precision = request.param.split("-")
    torch.manual_seed(0)
    return create_test_backend(name, getattr(torch, precision))


def make_leaf(backend, *shape, dtype=torch.float32):
    """Return a random leaf tensor that is exact in `backend.precision`, so that ReLU masks match the reference's."""
    return torch.randn(*shape).to(backend.precision).to(backend.device, dtype).requires_grad_()


def make_norm(backend, width):
    norm = nn.LayerNorm(width)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm.to(backend.device)


def apply_norm(norm, x):
    return F.layer_norm(x.double(), norm.normalized_shape, norm.weight.double(), norm.bias.double())


def assert_close(actual, expected, backend):
    assert (actual - expected).abs().max() <= TOLERANCE[backend.precision] * max(1, expected.abs().max())


def compute_leaf_gradients(outputs, output_gradients, leaves):
    """Backpropagate `output_gradients`, and return the gradients of `leaves`, which are then reset."""
    cast_gradients = [gradient.to(output) for gradient, output in zip(output_gradients, outputs, strict=True)]
    torch.autograd.backward(outputs, cast_gradients)
    leaf_gradients = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return leaf_gradients


def assert_outputs_and_gradients_close(actual, expected, leaves, backend):
    """`actual` and `expected` are tensors or tuples of tensors. A scalar loss gets an output gradient of 1."""
    actual_outputs = actual if isinstance(actual, tuple) else (actual,)
    expected_outputs = expected if isinstance(expected, tuple) else (expected,)
    output_gradients = [
        torch.randn_like(output) if output.dim() else torch.ones_like(output) for output in expected_outputs
    ]
    actual_tensors = [*actual_outputs, *compute_leaf_gradients(actual_outputs, output_gradients, leaves)]
    expected_tensors = [*expected_outputs, *compute_leaf_gradients(expected_outputs, output_gradients, leaves)]
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert_close(actual_tensor.double(), expected_tensor.double(), backend)


def run_seeded(backend, function):
    """Call `function` with a fixed seed, so that every call gets the same dropout mask."""
    backend.set_seed(1)
    return backend.run_graph(object(), function, [])


def get_sentence_heads(packed, layout, index, head_count):
    """Return sentence `index` of `packed` in float64, with shape (heads, length, head_dim)."""
    rows = packed.double().narrow(0, layout.starts[index], layout.lengths[index])
    return rows.unflatten(1, (head_count, -1)).transpose(0, 1)


def compute_reference_attention(q, k, v, pattern):
    """Compute attention one sentence at a time. Padding rows are zero."""
    outputs = []
    for index in range(len(pattern.queries.lengths)):
        queries = get_sentence_heads(q, pattern.queries, index, pattern.heads)
        keys = get_sentence_heads(k, pattern.keys, index, pattern.heads)
        values = get_sentence_heads(v, pattern.keys, index, pattern.heads)
        scale, bias = pattern.scoring
        scores = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
        if bias:
            positions, limit = torch.arange(keys.shape[1], device=q.device), len(bias.buckets) // 2
            distances = (positions - positions[:, None]).clamp(-limit, limit)
            scores = scores + bias.weight.double()[bias.buckets[distances + limit]].permute(2, 0, 1)
        if pattern.causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        outputs.append((scores.softmax(-1) @ values).transpose(0, 1).flatten(1))
    padding_row_count = len(q) - pattern.queries.lengths.sum()
    return F.pad(torch.cat(outputs), (0, 0, 0, padding_row_count))


@pytest.mark.parametrize("head_dim", [16, 80, 6])
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_attention_matches_reference(backend, head_dim, kind):
    width = 2 * head_dim
    query_count, key_count = backend.get_capacities(56, 85)
    query_layout = Layout.from_lengths(np.array([1, 17, 5, 33]), backend.device, query_count)
    if kind == "cross":
        key_layout = Layout.from_lengths(np.array([16, 1, 65, 3]), backend.device, key_count)
        pattern = AttentionPattern(query_layout, key_layout, 2, width)
        q = make_leaf(backend, query_count, width, dtype=backend.precision)
        kv = make_leaf(backend, key_count, 2 * width, dtype=backend.precision)
        leaves = [q, kv]
        expected = compute_reference_attention(q, *kv.chunk(2, 1), pattern)
        actual = backend.attend(q, kv, pattern)
    else:
        pattern = AttentionPattern(query_layout, query_layout, 2, width, causal=kind == "causal")
        qkv = make_leaf(backend, query_count, 3 * width, dtype=backend.precision)
        leaves = [qkv]
        expected = compute_reference_attention(*qkv.chunk(3, 1), pattern)
        actual = backend.attend(qkv, None, pattern)
    assert_outputs_and_gradients_close(actual, expected, leaves, backend)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_relative_bias_matches_reference(backend, causal):
    (row_count,) = backend.get_capacities(56)[:1]
    layout = Layout.from_lengths(np.array([1, 17, 5, 33]), backend.device, row_count)
    bias = RelativePositionBias(2, 8, 12, causal).to(backend.device)
    nn.init.normal_(bias.weight)
    pattern = AttentionPattern(layout, layout, 2, 32, causal, scoring=Scoring(0.5, bias))
    qkv = make_leaf(backend, row_count, 96, dtype=backend.precision)
    expected = compute_reference_attention(*qkv.chunk(3, 1), pattern)
    assert_outputs_and_gradients_close(backend.attend(qkv, None, pattern), expected, [qkv, bias.weight], backend)


def test_attention_dropout_mask_is_same_in_forward_and_backward(backend):
    layout = Layout.from_lengths(np.array([48]), backend.device)
    q, k, v = (make_leaf(backend, 48, 48, dtype=backend.precision) for _ in range(3))

    def run_attention(values):
        pattern = AttentionPattern(layout, layout, 1, 48, dropout=0.25)
        return run_seeded(backend, lambda: backend.attend(torch.cat([q, k, values], 1), None, pattern))

    is_kept = run_attention(torch.eye(48).to(v)) != 0  # identity values expose the attention weights
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    expected = ((q.double() @ k.double().T / 48**0.5).softmax(1) * is_kept / 0.75) @ v.double()
    assert_outputs_and_gradients_close(run_attention(v), expected, [q, k, v], backend)


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("operation", ["dropout", "add", "add_norm"])
def test_residual_operation_matches_reference(backend, operation, rate):
    stream = make_leaf(backend, 37, 48)
    branch = make_leaf(backend, 37, 48, dtype=backend.precision)
    norm = make_norm(backend, 48)
    is_kept = run_seeded(backend, lambda: backend.dropout(torch.ones_like(branch), rate)) != 0
    dropped = branch.double() * is_kept / (1 - rate)
    if operation == "dropout":
        actual = run_seeded(backend, lambda: backend.dropout(branch, rate))
        expected = dropped
        leaves = [branch]
    elif operation == "add":
        actual = run_seeded(backend, lambda: backend.add(stream, branch, rate))
        expected = stream + dropped, stream + dropped
        leaves = [stream, branch]
    else:
        actual = run_seeded(backend, lambda: backend.add_norm(stream, branch, norm, rate))
        expected = apply_norm(norm, stream + dropped), apply_norm(norm, stream + dropped)
        leaves = [stream, branch, *norm.parameters()]
    assert_outputs_and_gradients_close(actual, expected, leaves, backend)


@pytest.mark.parametrize("shape", [(37, 48), (3, 1100)])
def test_norm_matches_reference_and_preserves_residual_stream(backend, shape):
    stream = make_leaf(backend, *shape)
    norm = make_norm(backend, shape[1])
    expected = stream.double(), apply_norm(norm, stream)
    assert_outputs_and_gradients_close(backend.norm(stream, norm), expected, [stream, *norm.parameters()], backend)


def test_rms_norm_matches_reference(backend):
    stream = make_leaf(backend, 37, 48)
    norm = RMSNorm(48, 1e-2, gain=0.5).to(backend.device)
    nn.init.normal_(norm.weight)
    normalized = stream.double() / (stream.double().square().mean(1, keepdim=True) + 1e-2).sqrt()
    expected = stream.double(), 0.5 * norm.weight.double() * normalized
    assert_outputs_and_gradients_close(backend.norm(stream, norm), expected, [stream, norm.weight], backend)


@pytest.mark.parametrize(
    ("name", "function"), [("gelu_accurate", partial(F.gelu, approximate="tanh")), ("swish", F.silu), ("relu", F.relu)]
)
def test_gated_activation_matches_reference(backend, name, function):
    x = make_leaf(backend, 37, 96, dtype=backend.precision)
    expected = function(x.double()[:, :48]) * x.double()[:, 48:]
    assert_outputs_and_gradients_close(backend.activate_gated(x, name), expected, [x], backend)


@pytest.mark.parametrize("backend", ["cpu-float32", "cuda-float32"], indirect=True)
def test_dropout_masks_are_independent_and_have_requested_rate(backend):
    ones = torch.ones(32, 16384, device=backend.device)
    output, next_call_output = run_seeded(backend, lambda: [backend.dropout(ones, 0.3) for _ in range(2)])
    backend.set_seed(2)
    next_seed_output = backend.run_graph(object(), lambda: backend.dropout(ones, 0.3), [])
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.7])
    is_dropped = (output == 0).float()
    assert is_dropped.mean().item() == pytest.approx(0.3, abs=0.003)
    assert (is_dropped.view(-1, 1024).mean(0) - 0.3).abs().max() < 0.1
    for other_output in (next_call_output, next_seed_output, output.roll(1, 0), output.roll(1, 1), output.roll(16, 1)):
        correlation = torch.corrcoef(torch.stack([output.flatten(), other_output.flatten()]))[0, 1]
        assert correlation.abs() < 0.006


def test_layer_drop_has_requested_rate(backend):
    def increment_stream(hidden):
        return Hidden(hidden.residual + 1, hidden.inputs)

    zeros = torch.zeros(1, 16, device=backend.device)
    outputs = [backend.drop_layer(increment_stream, Hidden(zeros, zeros), 0.25).residual for _ in range(150)]
    assert torch.cat(outputs).mean().item() == pytest.approx(0.75, abs=0.12)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("row_count", "output_count"), [(9, 5), (1100, 150)])
def test_fused_linear_matches_reference(backend, row_count, output_count, relu):
    x = make_leaf(backend, row_count, 24)
    weights = [make_leaf(backend, output_count, 24) for _ in range(2)]
    biases = [make_leaf(backend, output_count) for _ in range(2)]
    prepared = backend.prepare_weights(weights, biases)
    expected = F.linear(x.double(), torch.cat(weights).double(), torch.cat(biases).double())
    if relu:
        expected = expected.relu()
    with torch.no_grad():
        assert_close(backend.linear(x, prepared, relu=relu), expected, backend)
    assert_outputs_and_gradients_close(
        backend.linear(x, prepared, relu=relu), expected, [x, *weights, *biases], backend
    )


def test_merged_and_unmerged_lora_match_reference(backend):
    x = make_leaf(backend, 20, 24)
    weights = [make_leaf(backend, 16, 24).detach() for _ in range(3)]
    factors = nn.Module()
    factors.scale = 0.5
    factors.down = make_leaf(backend, 3 * 4, 24)
    factors.up = make_leaf(backend, 3 * 16, 4)
    blocks = zip(weights, factors.up.double().chunk(3), factors.down.double().chunk(3), strict=True)
    expected = x.double() @ torch.cat([weight + 0.5 * up @ down for weight, up, down in blocks]).T
    assert_close(backend.linear(x, backend.prepare_weights(weights, [], [factors])), expected, backend)
    actual = backend.linear(x, backend.prepare_weights(weights, []), [factors])
    assert_outputs_and_gradients_close(actual, expected, [x, factors.down, factors.up], backend)


def test_embedding_matches_indexing(backend):
    ids = torch.randint(9, (40,)).to(backend.device)
    table = make_leaf(backend, 9, 5)
    assert_outputs_and_gradients_close(backend.embed(ids, table), table[ids], [table], backend)


@pytest.mark.parametrize(("row_count", "vocabulary_size"), [(40, 7), (250, 203), (5, 4101)])
def test_label_smoothed_loss_matches_reference(monkeypatch, backend, row_count, vocabulary_size):
    if backend.name == "cuda":  # Triton's interpreter is slow per row
        row_count = min(row_count, 40)
    # Force the logits to be computed in several chunks.
    monkeypatch.setattr(reference_loss, "_CPU_CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(cuda_linear, "_LOGIT_CHUNK_BYTES", 10_000)
    hidden = make_leaf(backend, row_count, 8)
    weight = make_leaf(backend, vocabulary_size, 8)
    bias = make_leaf(backend, vocabulary_size)
    labels = torch.randint(vocabulary_size, (row_count,)).to(backend.device)
    logits = F.linear(hidden.double(), weight.double(), bias.double())
    smoothed_targets = torch.full_like(logits, 0.1 / (vocabulary_size - 1)).scatter(1, labels[:, None], 0.9)
    smoothed_losses = F.cross_entropy(logits, smoothed_targets, reduction="none")
    nll_losses = F.cross_entropy(logits, labels, reduction="none")

    scale = torch.tensor(4.0, device=backend.device)
    loss, token_losses = backend.compute_loss(hidden, backend.prepare_weights([weight], [bias]), labels, 0.1, scale)
    assert_close(token_losses, torch.stack([smoothed_losses, nll_losses], 1), backend)
    assert_outputs_and_gradients_close(loss, 4 * smoothed_losses.sum(), [hidden, weight, bias], backend)


@pytest.mark.parametrize("backend", ["cpu-float32", "cpu-bfloat16"], indirect=True)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_loss_with_large_frozen_vocabulary_matches_reference(backend, smoothing):
    vocabulary_size = 2 * 4096 + 37
    hidden = make_leaf(backend, 21, 32)
    weight = 0.3 * torch.randn(vocabulary_size, 32)
    bias = torch.randn(vocabulary_size)
    boundary_labels = torch.tensor([0, 4095, 4096, vocabulary_size - 1])
    labels = torch.cat([boundary_labels, torch.randint(vocabulary_size, (17,))])
    output_weights = LowMemoryWeights([weight], [bias], backend.precision)
    loss, token_losses = backend.compute_loss(hidden, output_weights, labels, smoothing, torch.tensor(3.0))

    logits = F.linear(hidden, weight, bias)
    torch_smoothing = smoothing * vocabulary_size / (vocabulary_size - 1)
    expected = F.cross_entropy(logits, labels, label_smoothing=torch_smoothing, reduction="sum")
    assert_outputs_and_gradients_close(loss, 3 * expected, [hidden], backend)
    nll_losses = F.cross_entropy(logits, labels, reduction="none")
    assert (token_losses[:, 1] - nll_losses).abs().max() < 4 * TOLERANCE[backend.precision]


@pytest.mark.parametrize("backend", [*BACKENDS, "cpu-float16"], indirect=True)
@pytest.mark.parametrize("vocabulary_size", [6, 32, 1003])
def test_log_normalizers_and_top_k_match_torch(backend, vocabulary_size):
    logits = (torch.randn(11, vocabulary_size) * 9).to(backend.device, backend.precision)
    assert torch.allclose(backend.compute_log_normalizers(logits), logits.float().logsumexp(1), atol=1e-5)
    logits[:, 1] = -torch.inf
    values, columns = backend.find_top_k(logits, 5)
    assert torch.equal(values, logits.float().topk(5).values)
    assert torch.equal(values, logits.float().gather(1, columns))


@pytest.mark.parametrize("width", [48, 7])
@pytest.mark.parametrize(("name", "formula"), [("gelu", F.gelu), ("swish", F.silu)])
def test_activation_matches_reference(backend, width, name, formula):
    x = make_leaf(backend, 50, width, dtype=backend.precision)
    x.data *= 4
    x.data[0, :3] = torch.tensor([0, -1e4, 30])
    assert_outputs_and_gradients_close(backend.activate(x, name), formula(x.double()), [x], backend)
    absolute_tolerance = 2e-6 if x.dtype == torch.float32 else 0.1
    assert (backend.activate(x, name) - formula(x.double())).abs().max() < absolute_tolerance


def test_adam_matches_upstream_formula_and_honors_skip_flag(backend):
    parameter = nn.Parameter(torch.randn(300, 9).to(backend.device))
    expected = parameter.detach().double()
    exp_avg = exp_avg_sq = 0
    buffer = ParameterBuffer([[parameter]], backend.device)
    backend.attach_parameters(buffer, is_distributed=False)
    moments = [torch.zeros_like(buffer.values) for _ in range(2)]
    divisor = torch.tensor(3.0, device=backend.device)
    for step, is_skipped in [(1, False), (2, True), (2, False)]:
        gradient = parameter.grad.normal_().double() / 3
        settings = AdamStep(0.1, (0.9, 0.98), 0.01, 0.2, step, divisor, divisor.new_tensor(is_skipped))
        backend.step_adam(buffer.spans[parameter], *moments, settings)
        if not is_skipped:
            exp_avg = 0.9 * exp_avg + 0.1 * gradient
            exp_avg_sq = 0.98 * exp_avg_sq + 0.02 * gradient**2
            step_size = 0.1 * (1 - 0.98**step) ** 0.5 / (1 - 0.9**step)
            expected = expected * (1 - 0.1 * 0.2) - step_size * exp_avg / (exp_avg_sq.sqrt() + 0.01)
        assert (parameter - expected).abs().max() < 2e-6
    identity = torch.eye(9, device=backend.device)
    assert_close(backend.linear(identity, backend.prepare_weights([parameter], [])), expected.T, backend)
