"""The signature of a user's kernel names each axis of its operands and results, as an einsum does."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ipujax.graph.mesh import Shape

BATCH = "..."
_TENSOR = re.compile(r"(\.\.\.)?[A-Za-z]*")


class Signature(NamedTuple):
    """A signature has a letter for each axis of each tensor, after `...` if it has leading batch axes."""

    operands: tuple[str, ...]
    results: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> "Signature":
        """Read a signature such as `qd,nd->qn`."""
        if not isinstance(text, str):
            raise TypeError(f'kernel takes a signature such as "qd,nd->qn" first, not {text!r}')
        sides = [tuple(side.split(",")) for side in "".join(text.split()).split("->")]
        if len(sides) != 2 or not all(_TENSOR.fullmatch(axes) for side in sides for axes in side):
            raise ValueError(f'"{text}" is no signature. Give each axis one letter, as in "qd,nd->qn"')
        operands, results = sides
        for axes in (*operands, *results):
            if len(set(letters(axes))) < len(letters(axes)):
                raise ValueError(f'"{text}" names an axis twice in "{axes}". Give each its own letter')
        is_batched = any(BATCH in axes for axes in operands)
        if any((BATCH in axes) != is_batched for axes in results):
            raise ValueError(
                f'in "{text}", every result must begin with "..." if an operand does, or else none'
            )
        return Signature(operands, results)

    def __str__(self) -> str:
        return f"{','.join(self.operands)}->{','.join(self.results)}"

    @property
    def names(self) -> tuple[str, ...]:
        """Return the letters, in order of first use."""
        return tuple(dict.fromkeys("".join(map(letters, (*self.operands, *self.results)))))

    def batch_rank(self, shapes: Sequence[Shape]) -> int:
        """Return how many leading axes `...` stands for in operands of these shapes."""
        batches = {
            shape[: max(len(shape) - len(letters(axes)), 0)]
            for axes, shape in zip(self.operands, shapes)
            if BATCH in axes
        }
        if len(batches) > 1:
            raise ValueError(f'in "{self}", "..." stands for different shapes: {sorted(batches)}')
        return len(batches.pop()) if batches else 0

    def check(self, operands: Sequence[Shape], results: Sequence[Shape] | None = None) -> None:
        """Require shapes, without their batch axes, to be as the signature says."""
        sides = [("operand", self.operands, operands)]
        if results is not None:
            sides.append(("result", self.results, results))
        sizes: dict[str, int] = {}
        for role, named, shapes in sides:
            if len(named) != len(shapes):
                raise ValueError(f'the kernel "{self}" has {len(named)} {role}(s), but got {len(shapes)}')
            for number, (axes, shape) in enumerate(zip(map(letters, named), shapes)):
                fault = f'{role} {number} of the kernel "{self}" has shape {shape}'
                if len(axes) != len(shape):
                    raise ValueError(f'{fault}, but "{axes}" names {len(axes)} axes')
                for name, size in zip(axes, shape):
                    if sizes.setdefault(name, size) != size:
                        raise ValueError(f"{fault}, but {name} is {sizes[name]} elsewhere")


def letters(axes: str) -> str:
    """Return a tensor's named axes, without its batch axes."""
    return axes.removeprefix(BATCH)
