"""Latent functions under a kernel, for the families that have them."""

from gmexp.learning.latent.evidence import add_rows, condition, fit_process
from gmexp.learning.latent.predictive import Predictive
from gmexp.learning.latent.process import Process, TrainingRows, check_size
from gmexp.learning.latent.queries import input_gradients, joint_covariance
from gmexp.learning.latent.tuning import Tuning
from gmexp.learning.rows.one_node import fit_factor
from gmexp.likelihoods import FixedNormals
from gmexp.models.conditional import ConditionalModel
from gmexp.potentials.label_kernel import label_gram

__all__ = [
    "ConditionalModel",
    "FixedNormals",
    "Predictive",
    "Process",
    "TrainingRows",
    "Tuning",
    "add_rows",
    "check_size",
    "condition",
    "fit_factor",
    "fit_process",
    "input_gradients",
    "joint_covariance",
    "label_gram",
]
