import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from train.samples import graph_config, write_graphs

from ipujax.train import train


@pytest.fixture(scope="module", autouse=True)
def _compile_once(tmp_path_factory):
    """These tests train one small model many times over."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.getbasetemp() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": True,
    }
    before = {name: jax.config.values[name] for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply(settings)
    yield
    apply(before)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return graph_config(write_graphs(tmp_path_factory.mktemp("data") / "graphs.npz"))


@pytest.fixture(scope="module")
def unbroken(config, tmp_path_factory):
    return train(config, tmp_path_factory.mktemp("unbroken"), progress=False)
