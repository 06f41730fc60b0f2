"""Each back end's adapters by row, against float64 formulas on the unpacked weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_test_backend

from fairseq.ops.packed_adapter import PackedAdapter, RowAdapters, SiteWeights

SITE_COUNT = 4
BACKENDS = [
    ("reference", torch.float32, 1e-5),
    ("cpu", torch.float32, 1e-5),
    ("cpu", torch.int8, 3e-2),
    ("cuda", torch.float32, 1e-5),
    ("cuda", torch.float16, 3e-2),
]
# The indices of each row's adapters: runs that cross tiles, single rows, rows without any, and two in a row.
ROWS = [(0,)] * 5 + [()] * 2 + [(1,), (2,), (0, 2), (0, 2), (2, 1)] + [(1,)] * 7 + [(), (0,)]


def draw_weights(size, input_count, output_count, is_bottleneck=False, has_norm=False):
    down, up = torch.randn(size, input_count) / input_count**0.5, torch.randn(output_count, size) / size**0.5
    return SiteWeights(down, up, (torch.randn(size), torch.randn(output_count)) if is_bottleneck else (), has_norm)


def create_row_adapters(backend, all_sites, rows=ROWS):
    packed = [PackedAdapter.from_sites(sites, SITE_COUNT, backend.activation_dtype) for sites in all_sites]
    adapters = [[packed[index] for index in row] for row in rows]
    return RowAdapters.from_rows(adapters, backend.device, backend.activation_dtype)


@pytest.mark.parametrize(("name", "precision", "tolerance"), BACKENDS)
@pytest.mark.parametrize(("input_count", "output_count", "relu"), [(32, 16, False), (136, 24, True)])
def test_low_ranks_differ_by_row(name, precision, tolerance, input_count, output_count, relu):
    torch.manual_seed(0)
    backend, sites = create_test_backend(name, precision), range(1, 3)
    all_sites = [
        {site: draw_weights(rank, input_count, output_count) for site in used_sites}
        for rank, used_sites in [(4, [0, 1, 2]), (16, [2]), (40, [1, 2, 3])]
    ]
    x = torch.randn(len(ROWS), input_count).to(backend.activation_dtype)
    base = torch.randn(len(ROWS), len(sites) * output_count).to(backend.activation_dtype)
    expected = base.double()
    for row, indices in enumerate(ROWS):
        for index in indices:
            for site, block in zip(sites, expected[row].chunk(len(sites)), strict=True):
                if weights := all_sites[index].get(site):
                    block += weights.up.double() @ weights.down.double() @ x[row].double()
    adapters = create_row_adapters(backend, all_sites)
    actual = backend.add_row_low_ranks(base.to(backend.device), x.to(backend.device), adapters, sites, relu)
    torch.testing.assert_close(actual.cpu().double(), expected.relu() if relu else expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "precision", "tolerance"), BACKENDS)
@pytest.mark.parametrize("width", [32, 136])
def test_bottlenecks_differ_by_row(name, precision, tolerance, width):
    torch.manual_seed(0)
    backend = create_test_backend(name, precision)
    all_sites = [
        {site: draw_weights(size, width, width, True, has_norm)}
        for site, size, has_norm in [(3, 8, True), (0, 16, True), (3, 33, False)]
    ]
    stream = torch.randn(len(ROWS), width) + 1
    expected = stream.double()
    for row, indices in enumerate(ROWS):
        for weights in filter(None, (all_sites[index].get(3) for index in indices)):
            down, up, down_bias, up_bias = (tensor.double() for tensor in (*weights[:2], *weights.biases))
            x = F.layer_norm(expected[row], [width]) if weights.has_norm else expected[row]
            expected[row] += up @ (down @ x + down_bias).relu() + up_bias
    actual = backend.apply_row_bottlenecks(stream.to(backend.device), create_row_adapters(backend, all_sites), 3)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_row_does_not_depend_on_its_neighbors(name):
    """The neighbors' adapter produces NaN."""
    torch.manual_seed(0)
    backend, weights = create_test_backend(name), draw_weights(16, 32, 16)
    all_sites = [{0: weights}, {0: weights._replace(up=weights.up * np.nan)}]
    x, outputs = torch.randn(6, 32, device=backend.device), []
    for rows in [[(0,)] * 6, [(1,), (0,)] * 3]:
        adapters = create_row_adapters(backend, all_sites, rows)
        outputs.append(backend.add_row_low_ranks(x.new_zeros(6, 16), x, adapters, range(1), True))
    assert torch.equal(outputs[0][1::2], outputs[1][1::2])
    assert outputs[1][::2].isnan().all()
