"""The out-of-distribution (OOD) detector: a few signals behind one interface, and their fusion."""

from keras_credal._ood._augmentation import compute_outlier_rate, relax_detector
from keras_credal._ood._coverage import is_rate_above
from keras_credal._ood._detector import OODDetector
from keras_credal._ood._extension import extend_detector, update_detectors
from keras_credal._ood._filter_responses import get_grid_shape
from keras_credal._ood._fitting import fit_detectors, get_min_rows_per_class
from keras_credal._ood._fusion import OODScores
from keras_credal._ood._signal import SAMPLE_SIZE, DetectorLayout, DetectorSample
from keras_credal._ood._signal_rows import DetectorRows, read_rows
