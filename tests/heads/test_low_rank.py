"""With many classes, half-widths depend on a few linear functions of the features."""

import keras
import numpy as np
import pytest

import keras_credal as kc
from tests.helpers import assert_same_outputs, build_sequential, make_blobs, predict_outputs


def build_backbone():
    return build_sequential((6,), keras.layers.Dense(160, "relu"))


@pytest.mark.parametrize(
    ("num_classes", "options", "expected"),
    [(257, {}, 16), (256, {}, None), (257, {"sharpen": False}, None), (3, {"width_rank": 2}, 2)],
)
def test_rank_is_limited_only_where_adapt_replaces_many_half_widths(num_classes, options, expected):
    model = kc.CreNet(build_backbone(), num_classes, distance_aware=False, **options)
    assert kc.CreNet.from_config(model.get_config()).head.width_rank == expected


def test_config_of_earlier_format_has_full_rank():
    config = kc.CreNet(build_backbone(), 257, distance_aware=False).get_config()
    del config["width_rank"]
    assert kc.CreNet.from_config(config | {"format_version": 2}).head.kernel.shape == (160, 514)


@pytest.mark.slow
def test_refitted_bounds_equal_those_of_full_rank(tmp_path):
    keras.utils.set_random_seed(0)
    x, y = make_blobs(900, 300)
    model = kc.CreNet(build_backbone(), 300, normalize=False)
    model.compile("adam")
    model.fit(x, y, verbose=0)
    full = kc.CreNet(model.backbone, 300, normalize=False, width_rank=None)
    kernel = model.head.kernel.numpy()
    full.head.set_weights([np.c_[kernel, np.zeros_like(kernel)], model.head.bias.numpy()])
    expected = predict_outputs(full.adapt(x, y, verbose=0), x[:50])
    actual = predict_outputs(model.adapt(x, y, verbose=0), x[:50])
    for key in ("lower", "upper", "probabilities"):
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-4)
    model.save(tmp_path / "model.keras")
    assert_same_outputs(predict_outputs(kc.load_model(tmp_path / "model.keras"), x[:50]), actual)
