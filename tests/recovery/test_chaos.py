import pytest
from chaos import chaos


@pytest.mark.tensorflow
def test_a_few_kills_at_random_moments_change_nothing(tmp_path):
    made, differences = chaos(tmp_path, kills=3)
    assert made.total() > 0
    assert differences == []
