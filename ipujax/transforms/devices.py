"""Share out real devices among a training step's replicas and shards."""

from collections.abc import Hashable
from typing import NamedTuple

from jax.sharding import Mesh

from ipujax.graph.mesh import Axes
from ipujax.options import Options
from ipujax.plan.sharding.meshing import Meshing


class Devices(NamedTuple):
    """These are the real devices on which the emulator runs a training step."""

    mesh: Mesh  # an axis of replicas, then one of shards if those have devices of their own

    @staticmethod
    def of(mesh: Mesh, options: Options) -> "Devices":
        """Share out a mesh's devices. Replicas get them first, since they meet least often."""
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r}")
        replicas, shards = options.replicas, options.shards
        if replicas % mesh.size == 0:
            shape = (mesh.size,)
        elif shards > 1 and mesh.size % shards == 0 and replicas % (mesh.size // shards) == 0:
            shape = mesh.size // shards, shards
        else:
            counts = f"replicas={replicas} and shards={shards}" if shards > 1 else f"replicas={replicas}"
            fitting = mesh.size if mesh.size % shards else mesh.size // shards
            raise ValueError(f"{counts} do not divide among {mesh.size} devices; use replicas={fitting}")
        if options.axis_name is not None and replicas > shape[0]:
            raise ValueError(
                f"with axis_name and mesh, each replica needs devices of its own; use replicas={shape[0]}, "
                f"not {replicas}, or leave mesh out"
            )
        names = "replica" if options.axis_name is None else options.axis_name, "ipujax_shards"
        return Devices(Mesh(mesh.devices.reshape(shape), names[: len(shape)]))

    @property
    def replica_axis(self) -> Hashable:
        return self.mesh.axis_names[0]

    def virtual_axes(self, meshing: Meshing) -> Axes:
        """Return the axes of a plan's mesh whose IPUs share a device."""
        return meshing.mesh if len(self.mesh.axis_names) == 1 else meshing.data_axes

    def for_plan(self, meshing: Meshing) -> Mesh:
        """Name the devices' axes as the plan's collectives do."""
        real = [axis for axis in meshing.mesh if axis not in self.virtual_axes(meshing)]
        devices = self.mesh.devices.reshape(-1, *(axis.size for axis in real))
        return Mesh(devices, (self.replica_axis, *(axis.bound_name for axis in real)))
