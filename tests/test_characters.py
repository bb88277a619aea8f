"""The experiment on character models, at a small size."""

import math
import shutil

import pytest

from experiments import characters, kjv


def test_bigrams_as_worked_by_hand():
    unigram = (1 + 2 / 3) / (3 + 2)  # "b" is 1 of 3 characters, of 2 kinds, in an alphabet of 3
    bigram = (1 + 2 * unigram) / (2 + 2)  # and 1 of the 2, of 2 kinds, that follow "a"
    assert characters.ngram_bits(["aab"], ["ab"], 2, 3) == pytest.approx(-math.log2(bigram))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bible"), reason="needs Debian's bible-kjv and bible-kjv-text")
def test_every_model_learns_from_a_few_chapters(monkeypatch):
    monkeypatch.setattr(characters, "BATCH_SIZE", 2)
    text = "\n".join(kjv.verses("Gen1:1-Gen6:22"))
    bits = characters.main(text, steps=4)
    assert {"3-grams", "lstm", "gpt"} <= bits.keys()
    assert max(bits.values()) < math.log2(len(set(text))) - 1
