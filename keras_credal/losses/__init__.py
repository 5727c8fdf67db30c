"""The loss for models that end in `IntervalDense` or `IntervalSoftmax`."""

from keras_credal.losses._credal_crossentropy import CredalCrossentropy

__all__ = ["CredalCrossentropy"]
