from pathlib import Path

import pytest

import ipujax
from ipujax.hardware import topology
from ipujax.plan import routes


@pytest.mark.parametrize(
    ("name", "float16", "float32"),
    [("gc2", 124.5, 31.1), ("gc200", 249.7, 62.4), ("bow", 348.6, 87.1), ("c600", 280, 70)],
)
def test_peak_rates_are_the_published_ones(name, float16, float32):
    chip = ipujax.system(name)
    rates = chip.float16_macs_per_cycle, chip.float32_macs_per_cycle
    assert [2 * rate * chip.tiles * chip.clock_hz / 1e12 for rate in rates] == pytest.approx(
        [float16, float32], 0.005
    )


def test_chips_link_and_pods_partition():
    assert ipujax.system("c600", ipus=8).ipus == 8
    assert ipujax.system("bow-pod64", ipus=4).hosts == 4
    with pytest.raises(ValueError, match="ipus=17 is more than the 16"):
        ipujax.system("pod16", ipus=17)


def test_the_example_file():
    custom = ipujax.system(Path(__file__).parents[2] / "configs/systems/wide-exchange.yaml")
    assert (custom.name, custom.tiles, custom.clock_hz) == ("wide-exchange", 1024, 1.85e9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "chip.yaml"
    path.write_text("# café\r\nbase: Pod16\r\nclock_hz: 2e9\r\ntile_bytes: 1e6\r\n", encoding)
    assert ipujax.system(path) == ipujax.system("pod16", name="chip", clock_hz=2e9, tile_bytes=10**6)


def test_values_mean_what_they_look_like(tmp_path):
    (path := tmp_path / "chip.yaml").write_text("version: '1'\nname: 2024-01-02\ntiles: 0100")
    assert ipujax.system(path) == ipujax.system("bow", name="2024-01-02", tiles=100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tile_byte: 5", "did you mean 'tile_bytes'"),
        ("tiles: 1:30", "whole number"),
        ("tiles: 0", "at least 1"),
        ("tiles: 1.5", "whole number"),
        ("tiles: 4\ntiles: 8", 'line 2: .*duplicate key "tiles"'),
        ("clock_hz: fast", "positive number"),
        ("clock_hz: .nan", "positive number"),
        ("base: mk9", "bow-pod256"),
        ("version: 2", "version 2"),
        ("- 1", "key: value"),
        ("a: [", "line 1"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, text, message):
    (path := tmp_path / "chip.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)chip.yaml.*{message}"):
        ipujax.system(path)


def test_successive_ipus_are_neighbours_and_a_rack_is_a_torus():
    pod = ipujax.system("pod64")
    assert {len(topology.route(pod, ipu, (ipu + 1) % 64)) for ipu in range(64)} == {1}
    assert topology.route(pod, 0, 3) == [(0, 3)] and len(topology.route(pod, 0, 32)) == 16
    assert topology.route(pod, 0, 5) == [(0, 3), (3, 4), (4, 5)]


def test_only_traffic_between_racks_uses_the_gateways():
    pod = ipujax.system("pod256")
    assert (
        routes.link_copy(pod, 0, 63, 100, 65, 1).gateway_bytes
        == 0
        < routes.link_copy(pod, 63, 64, 100, 65, 1).gateway_bytes
    )
    assert (
        routes.ring_pass(pod, 16, 4, 100, 1).gateway_bytes
        == 0
        < routes.ring_pass(pod, 17, 4, 100, 1).gateway_bytes
    )
    assert routes.ring_pass(pod, 4, 1, 100, 1).collective_bytes == 75 / 2
