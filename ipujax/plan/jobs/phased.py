"""The job of a phased schedule has a stage for each layer, and they all run on the same IPUs."""

from ipujax.options import Options
from ipujax.plan.jobs.job import Cuts, Partition
from ipujax.plan.jobs.pipeline import PipelineJob, StagedFunction, layered_flow
from ipujax.plan.pipeline import phases
from ipujax.plan.pipeline.local import LocalFunction
from ipujax.plan.pipeline.tasks import Pipeline

_OPENING_STAGES = 2  # so that a checkpoint around more than a quarter of the weights is opened


class PhasedJob(PipelineJob):
    """This job cuts a function into layers, and keeps all but the running one in Streaming Memory."""

    can_offload_more = False

    def _likely_stages(self) -> int:
        return _OPENING_STAGES

    @property
    def fixed_cuts(self) -> Cuts | None:
        if pinned := super().fixed_cuts:
            return pinned
        flow = layered_flow(self.whole, self.function.states)
        starts = phases.layer_starts(flow, self.shard().weight_bytes(flow.top_level), self.options.system)
        return Cuts(starts, (0,) * (len(starts) + 1))

    def assign_stages(self, sharded: LocalFunction, cuts: Cuts | None, unrolls_scans: bool) -> StagedFunction:
        staged = super().assign_stages(sharded, cuts, unrolls_scans=True)
        if any(node.scope.ipu is not None for node in self.whole.graph.nodes):
            return staged
        staging = staged.staging
        return StagedFunction(staging._replace(ipus=(0,) * len(staging.ipus)), staged.graph)

    def _pipeline(self, staged: StagedFunction) -> Pipeline:
        return phases.with_parking(super()._pipeline(staged), self.meshing.mesh)

    def cut_into_sections(self, staged: StagedFunction) -> Partition:
        partition = super().cut_into_sections(staged)
        assert partition.pipeline is not None
        return partition._replace(streamed=partition.streamed | phases.offload_groups(partition.pipeline))


def job_class(options: Options) -> type[PipelineJob]:
    """Return the kind of job that the schedule needs."""
    return PhasedJob if options.scheduler.is_phased else PipelineJob
