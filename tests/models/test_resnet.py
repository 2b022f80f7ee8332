import jax
import pytest

from ipujax import models
from ipujax.train import RunConfig, workload


def test_parameters_and_work_are_those_of_version_1_5():
    model, images = models.ResNet50(dtype="float16"), jax.ShapeDtypeStruct((1, 224, 224, 3), "float16")
    program, (logits, variables) = jax.make_jaxpr(model.init_with_output, return_shape=True)(
        jax.random.key(0), images
    )
    assert (logits.shape, logits.dtype) == ((1, 1000), "float16")
    assert "layer_15" in variables["batch_stats"]
    # torchvision's figures for resnet50. Version 1, with its strides on the 1 × 1 convolutions, has 3.86e9.
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == 25_557_032
    convolutions = [e for e in program.eqns if e.primitive.name == "conv_general_dilated"]
    products = sum(
        e.outvars[0].aval.size * e.invars[1].aval.size // e.invars[1].aval.shape[-1] for e in convolutions
    )
    assert products == pytest.approx(4.09e9, rel=0.005)


def test_its_name_gives_a_training_step_on_bytes():
    work = workload(RunConfig.named("resnet50").replace(outputs=10, precision="float16"))
    batch = work.batch(2)
    assert (batch["images"].shape, batch["images"].dtype) == ((2, 224, 224, 3), "uint8")
    assert work.params["head"]["kernel"].shape == (2048, 10)
    assert jax.eval_shape(work.loss_fn, work.params, batch, jax.random.key(0)).shape == ()
