import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)  # for meshes
jax.config.update("jax_disable_most_optimizations", True)  # compiles, not runs, take the time here
if jax.default_backend() != "cpu":  # or plain JAX, the oracle, would multiply float32 in fewer bits
    jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), derandomize=False, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture
def optimized():
    """For the few tests whose runs take longer than their compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
