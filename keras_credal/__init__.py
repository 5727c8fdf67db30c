"""Credal Deep Ensembles for Keras: probability bounds and an honest "I don't know"."""

from keras_credal import export, layers, losses, metrics, ops
from keras_credal._calibration._record import Calibration
from keras_credal._inference._explain import OODExplanation
from keras_credal._tasks import CredalOutputs
from keras_credal.evaluation import plots
from keras_credal.evaluation._drift import DriftMonitor
from keras_credal.evaluation._evaluate import evaluate
from keras_credal.evaluation._report import Report
from keras_credal.models._crenet import CreNet
from keras_credal.models._distill import distill
from keras_credal.models._ensemble import CredalEnsemble
from keras_credal.models._files import load_model
from keras_credal.models._from_classifier import from_classifier
from keras_credal.models._model import CredalModel
from keras_credal.models._wrapper import CredalWrapper, CreDRO

__version__ = "0.4.0"

__all__ = [
    "Calibration",
    "CreDRO",
    "CreNet",
    "CredalEnsemble",
    "CredalModel",
    "CredalOutputs",
    "CredalWrapper",
    "DriftMonitor",
    "OODExplanation",
    "Report",
    "distill",
    "evaluate",
    "export",
    "from_classifier",
    "layers",
    "load_model",
    "losses",
    "metrics",
    "ops",
    "plots",
]
