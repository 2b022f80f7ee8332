"""The tuner: the best ways to train or to serve a model on a given system.

Training, phased training and serving share one space, one evaluator and one kind of result. A strategy only
decides which candidate the evaluator sees next.

entry       the public functions, which turn their arguments into problems
problem     a model as shapes, and the goal that ranks its configurations
space       the candidates, less whatever the user holds fixed
estimator   quick estimates from a `cost_table`, corrected by every plan so far
evaluator   real reports on candidates, within a `budget`
strategies  the orders in which candidates are tried
search      which strategies run, on which system; and the notes on the outcome
results     what comes back, which `files` saves and `poptorch` translates
"""

from ipujax.analysis.tuning.entry import tune, tune_config, tune_inference, tune_inference_config
from ipujax.analysis.tuning.files import load_options
from ipujax.analysis.tuning.results import Configuration, Tuning

__all__ = [
    "Configuration",
    "Tuning",
    "load_options",
    "tune",
    "tune_config",
    "tune_inference",
    "tune_inference_config",
]
