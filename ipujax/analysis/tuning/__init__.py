"""The tuner: the fastest ways to train a model at a given batch size on a given system.

problem    the model as shapes, and its real reports
space      the recipes to choose from
survey     the planner's splitter on one size of micro-batch; `names` lets `stages=` express its cuts
forecast   estimates for every recipe, corrected by the plans made so far
trials     plans without the update, and how to tighten one that overflows
search     best first, from estimates to drafts to reports, within a `budget`
caution    whether a doubtful plan may win
frugal     the last resort; `obstacles` says why even that failed
phased     shards, replicas and micro-batches for weights that must be streamed
layouts    which of those searches to run, for which numbers of shards
results    what comes back, as an `outcome`; `poptorch` and `files` translate it
serving/   the same for inference, where latency counts too
"""

from ipujax.analysis.tuning.entry import tune, tune_config
from ipujax.analysis.tuning.files import load_options
from ipujax.analysis.tuning.results import Configuration, Tuning
from ipujax.analysis.tuning.serving.entry import tune_inference, tune_inference_config

__all__ = [
    "Configuration",
    "Tuning",
    "load_options",
    "tune",
    "tune_config",
    "tune_inference",
    "tune_inference_config",
]
