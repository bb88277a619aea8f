import pytest

from experiments import digits, japanese_vowels


@pytest.mark.slow
def test_the_demo_gets_97_percent():
    assert digits.main() >= 0.97


@pytest.mark.slow
def test_japanese_vowels_beats_its_authors(shared_data):
    assert japanese_vowels.accuracy(*japanese_vowels.load(shared_data), seed=0) >= 0.941
