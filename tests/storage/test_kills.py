import pytest

import jaxdl
from experiments import kill_and_resume


@pytest.mark.slow
def test_a_run_that_is_killed_three_times_ends_on_the_same_bits(tmp_path):
    kill_and_resume.run(3, tmp_path)  # raises if they differ
    assert jaxdl.Checkpoints(tmp_path).steps[-1] > 3 * 2 * kill_and_resume.SAVE_EVERY
