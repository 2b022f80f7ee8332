"""The verdict and the range of a report, and how they are shown and stored."""

import json

import jax
import jax.numpy as jnp
import pytest

import ipujax
from ipujax.report import comparison, files, page, text, trust

X = jax.ShapeDtypeStruct((2048, 2048), "float16")


def width(fn, *args, **options):
    report = ipujax.jit(fn, **options).report(*args)
    low, high = report.step_seconds_range
    assert low < report.step_seconds < high
    return high / low


def filled_to(share):
    """The report of one call on tiles that it fills to this share."""
    needed = ipujax.jit(jnp.negative).report(X).peak_bytes.max()
    return ipujax.jit(jnp.negative, system=ipujax.system(tile_bytes=int(needed / share) + 1)).report(X)


def test_the_range_is_wider_for_work_that_was_validated_less():
    product = width(jnp.matmul, X, X)
    from_host = width(jnp.matmul, X, X, host_argnums=(0, 1))
    rough = width(jnp.fft.fft, jax.ShapeDtypeStruct(X.shape, "complex64"))
    assert 1.1 < product < from_host < rough
    assert rough == pytest.approx(9, rel=0.05)


def test_gathers_and_scatters_have_their_own_share_of_the_range():
    indices = jax.ShapeDtypeStruct((2048,), "int32")
    shares = trust.time_shares(ipujax.jit(lambda x, ids: jax.ops.segment_sum(x, ids, 512)).plan(X, indices))
    assert shares["gathers and scatters"] > 0.3 and sum(shares.values()) == pytest.approx(1)
    assert trust.time_shares(ipujax.jit(jnp.matmul).plan(X, X))["gathers and scatters"] == 0


def test_a_call_without_work_has_a_range_of_nothing():
    assert ipujax.jit(lambda x: x).report(X).step_seconds_range == (0, 0)


@pytest.mark.parametrize(
    ("share", "verdict", "headline"),
    [(0.4, "fits", "Fits"), (0.97, "doubtful", "DOUBTFUL"), (1.03, "does not fit", "DOES NOT FIT")],
)
def test_a_narrow_fit_is_doubtful_but_still_fits(share, verdict, headline):
    report = filled_to(share)
    assert (report.verdict, report.fits) == (verdict, share < 1)
    assert str(report).startswith(headline) and "On real IPUs" in str(report)
    data = report.to_dict()
    assert (data["verdict"], data["step_seconds_range"]) == (verdict, list(report.step_seconds_range))
    assert ("for more margin" in str(report)) == (verdict == "doubtful")


def test_the_remedy_for_doubt_leaves_more_room_and_no_other_takes_it_away():
    options = {"system": ipujax.system("bow", tiles=64, tile_bytes=768 * 1024), "memory_proportion": 0.45}
    report = ipujax.jit(jnp.matmul, **options).report(X, X)
    assert report.verdict == "doubtful"
    assert [line for line in str(report).splitlines() if "memory_proportion" in line] == [
        "Try: for more margin, memory_proportion=0.3: shrinks the temporaries"
    ]
    tighter = ipujax.jit(jnp.matmul, **options | {"memory_proportion": 0.3}).report(X, X)
    assert tighter.peak_bytes.max() < report.peak_bytes.max()


def test_a_report_saved_without_them_still_opens(tmp_path):
    data = filled_to(0.97).to_dict()
    older = {key: value for key, value in data.items() if key not in ("verdict", "step_seconds_range")}
    (tmp_path / "old.json").write_text(json.dumps(older))
    read = files.read(tmp_path / "old.json")
    assert text.summary(read).startswith("Fits") and "On real IPUs" not in text.summary(read)
    assert comparison.compare(read, data)["totals"]["verdict"] == ["fits", "doubtful"]
    assert page.render([read, data], ["old", "new"])


@pytest.mark.parametrize(
    "change", [{"verdict": "does not fit"}, {"step_seconds_range": [5, 9]}, {"verdict": "ok"}]
)
def test_a_saved_report_that_contradicts_itself_is_damaged(change, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(filled_to(0.4).to_dict() | change))
    with pytest.raises(ValueError, match=f"damaged.*{next(iter(change))}"):
        files.read(tmp_path / "run.json")
