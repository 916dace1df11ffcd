"""What the tests of accelerated processors share."""

import numpy as np

MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def tiny_tokenizer(transformers):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", "see", *MARKS, *"0123456789"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", extra_special_tokens=MARKS)


def assert_alike(actual, expected, note=""):
    """In containers, types and values."""
    assert isinstance(actual, type(expected)), note
    if hasattr(expected, "keys"):
        assert set(actual) == set(expected), note
        for key in expected:
            assert_alike(actual[key], expected[key], f"{note} {key}")
    elif isinstance(expected, list | tuple):
        for own, right in zip(actual, expected, strict=True):
            assert_alike(own, right, note)
    elif expected is None or isinstance(expected, str):
        assert actual == expected, note
    else:
        own, right = np.asarray(actual), np.asarray(expected)
        assert (own.shape, own.dtype) == (right.shape, right.dtype), note
        np.testing.assert_allclose(own, right, rtol=0, atol=1e-5, err_msg=note)
