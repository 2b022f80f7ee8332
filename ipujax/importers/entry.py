"""The importers' public functions. Each loads the optional packages that it needs only when it is called."""

from typing import TYPE_CHECKING, Any

from ipujax.extras import require_extra
from ipujax.reading import PathLike

if TYPE_CHECKING:
    from ipujax.importers.onnx.model import ImportedModel
    from ipujax.importers.pytorch.model import TorchModel


def from_onnx(path: PathLike) -> "ImportedModel":
    """Read an ONNX file as weights and an ordinary JAX function.

    >>> model = ipujax.from_onnx("model.onnx")
    >>> logits = ipujax.jit(model.apply)(model.params, images)

    See docs/importing.md.
    """
    require_extra("onnx", "reading an ONNX file")
    from ipujax.importers.onnx.files import read_model

    return read_model(path)


def from_torch(module: Any, /, *example_inputs: Any, **named_inputs: Any) -> "TorchModel":
    """Export a PyTorch module, in its present mode, as weights and an ordinary JAX function.

    >>> model = ipujax.from_torch(module.eval(), torch.randn(2, 3, 224, 224))
    >>> logits = ipujax.jit(model.apply)(model.params, images)

    `apply` takes the tensors among the examples, in order. The rest stay fixed. See docs/importing.md.
    """
    require_extra("torch", "importing a PyTorch module")
    from ipujax.importers.pytorch.model import TorchModel

    return TorchModel(module, example_inputs, named_inputs)
