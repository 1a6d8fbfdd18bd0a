"""The texts and the JPEGs that the pipelines take, and their tokeniser. All are made from seeds."""

import io
import itertools
import json

import numpy as np

from benchmarks.encoder import SHORT, VOCABULARY

JPEG_SIDE = 256

_SYLLABLES = [first + second for first in "bdgklmnprst" for second in "aeiou"]
_WORDS = map("".join, itertools.product(_SYLLABLES, repeat=3))
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]

#: As many tokens as BERT has, by their numbers. The words are made up.
TOKENS = {
    token: number
    for number, token in zip(range(VOCABULARY), itertools.chain(_SPECIAL, _WORDS), strict=False)
}


def tokenizer():
    """The text of a ``tokenizer.json``, with the steps of BERT's own."""
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    pieces = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    ends = {name: [f"[{name.upper()}]", TOKENS[f"[{name.upper()}]"]] for name in ("cls", "sep")}
    padding = {"pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "BertNormalizer", "lowercase": True, **cleaning},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {"type": "WordPiece", "unk_token": "[UNK]", "vocab": TOKENS, **pieces},
            "post_processor": {"type": "BertProcessing", **ends},
            "padding": {"strategy": {"Fixed": SHORT}, "direction": "Right", **padding},
        }
    )


def texts(count):
    """Of 6 to 20 words."""
    random, words = np.random.default_rng(2), list(TOKENS)[len(_SPECIAL) :]
    lengths = np.linspace(6, 20, count).astype(int)
    return [" ".join(random.choice(words, n)).capitalize().encode() for n in lengths]


def jpegs(count):
    """Blurred noise. Each has less contrast than the last, so that their scores are far apart."""
    from PIL import Image

    noise, files = np.random.default_rng(2).uniform(-100, 100, (64, 64, 3)), []
    for number in range(count):
        pixels = (noise * 0.8**number + (124, 116, 104)).astype(np.uint8)
        image = Image.fromarray(pixels).resize((JPEG_SIDE, JPEG_SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files
